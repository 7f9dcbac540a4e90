"""Pages for classes, isolation policies, profiles, regions, routes and identities."""

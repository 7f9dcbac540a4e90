"""Classes, routes, profiles, releases, and the roles that say who may use and change them."""

"""Pages for users, API tokens and single sign-on groups."""

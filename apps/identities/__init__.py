"""Authorised accounts on sites, with their stored sessions and secrets."""

"""Authorised accounts on sites, with their stored sessions, secrets and client certificates."""

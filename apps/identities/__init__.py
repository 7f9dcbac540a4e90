"""Authorised accounts: their stored sessions and their secrets."""

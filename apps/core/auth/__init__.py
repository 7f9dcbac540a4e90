"""Kinds of user account, and API tokens."""

"""Kinds of user account, API tokens, and one-time passwords."""

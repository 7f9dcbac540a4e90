"""Loads and saves an identity's session, and logs in again when the session has lapsed."""

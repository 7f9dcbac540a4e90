"""Logs an identity in again when its saved session has lapsed."""

"""Base classes for management commands, and the token commands."""

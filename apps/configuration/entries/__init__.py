"""Validate and save policy entries: the one write path for policy files, the API and the console."""

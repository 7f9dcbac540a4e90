"""Choosing the next job for a group, and claiming it."""

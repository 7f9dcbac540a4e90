"""Temporary changes that make a page look right in a capture, and are undone after it."""

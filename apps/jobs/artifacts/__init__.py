"""Storing the files that jobs produce, and serving them as downloads."""

"""Comparing a candidate release with the active one, by performance and by job output."""

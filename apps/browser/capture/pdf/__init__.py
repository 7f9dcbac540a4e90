"""Prints a page to PDF."""

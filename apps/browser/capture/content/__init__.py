"""Reads a page as HTML, plain text or Markdown."""

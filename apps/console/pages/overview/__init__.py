"""The overview, which is the console's home page."""

"""The REST API. Its views only call the other apps' services and selectors."""

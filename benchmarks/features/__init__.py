"""The `features` benchmark: each feature through each interface, against plain Playwright doing the same work."""

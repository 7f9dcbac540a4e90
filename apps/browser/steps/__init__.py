"""The steps that need more than a call to Playwright, and the running of a class's Python function."""

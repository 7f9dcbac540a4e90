"""Runs an attempt in Chromium through Playwright. No Django."""

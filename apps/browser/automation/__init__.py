"""Attaches Playwright to a job's context through the relay."""

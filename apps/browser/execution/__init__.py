"""Runs one attempt, from opening its browser context to closing it."""

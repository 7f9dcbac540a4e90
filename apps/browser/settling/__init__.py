"""Waits until a page has settled: its requests have ended, and its timers and animations have run out."""

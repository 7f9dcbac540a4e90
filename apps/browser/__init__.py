"""Runs an attempt in Chromium, over the DevTools protocol (CDP). No Django."""

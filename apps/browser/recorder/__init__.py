"""Replays a recording from Chrome DevTools' Recorder. `apps.jobspec.recording` has the format."""

"""Loads an identity's saved session into a context, and reads it back when the job ends."""

"""Runs a job's steps, or its class's Python function."""

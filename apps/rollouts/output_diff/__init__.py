"""Comparing the output of jobs on two releases, allowing for what varies between baseline runs."""

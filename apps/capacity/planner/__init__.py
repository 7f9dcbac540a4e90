"""Capacity plans, scheduled peaks, autoscaling advice, and whether a host can be removed."""

"""Measuring how many jobs a host can run, approving limits on that evidence, and planning hosts."""

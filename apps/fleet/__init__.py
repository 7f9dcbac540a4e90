"""Hosts, their groups, and the limits in force."""

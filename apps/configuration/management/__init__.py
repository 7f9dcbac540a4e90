"""Management commands for policy, readiness, status and local users."""

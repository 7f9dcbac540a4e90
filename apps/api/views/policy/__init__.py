"""Endpoints for the entries of a policy file, and for profile approvals."""

"""Unfold's settings."""

UNFOLD = {"SITE_TITLE": "Loadline", "SITE_HEADER": "Loadline"}

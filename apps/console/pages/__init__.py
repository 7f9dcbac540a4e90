"""A module for each part of the sidebar."""

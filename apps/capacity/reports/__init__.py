"""Measurements and limits laid out for people: sections, charts, the HTML export and terminal output."""

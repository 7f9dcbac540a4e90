"""Render sections as one HTML file, which loads nothing and runs no script. The console uses the same templates."""

from collections.abc import Iterable
from dataclasses import replace

from django.template.loader import render_to_string

from apps.core.rendering.sections import Section, Table


def render_html(title: str, sections: Iterable[Section]) -> str:
    # A browser does not print what is collapsed.
    unfolded = [replace(section, is_folded=False) if isinstance(section, Table) else section for section in sections]
    return render_to_string("sections/report.html", {"title": title, "sections": unfolded})

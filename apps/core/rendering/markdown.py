"""Render sections as a GitHub Flavored Markdown document."""

import re
from collections.abc import Iterable, Sequence

from apps.core.rendering.sections import Banner, Checklist, Facts, Section, Table

_COMMAND = re.compile(r"(`loadline [\w .-]+`)")
_INLINE_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#!$@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_BLOCK_MARKER = re.compile(r"^(?=[-+])|^\d+(?=[.)]( |$))")


def render_markdown(title: str, sections: Iterable[Section]) -> str:
    blocks = [f"# {_escape(title)}", *(block for section in sections for block in _render_section(section))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _render_section(section: Section) -> list[str]:
    """Return the section's blocks, some of which may be empty."""
    heading = section.title and f"## {_escape(section.title)}"
    match section:
        case Banner():
            paragraphs = [(section.title, section.text), ("What to do", section.advice), ("", section.note)]
            return [_render_paragraph(text, label) for label, text in paragraphs if text]
        case Facts():
            return [heading, _render_table(["", ""], section.values.items()), _render_paragraph(section.footer)]
        case Table() if section.rows or section.empty:
            cells = [row.cells for row in section.rows]
            body = _render_table(section.headings, cells) if cells else _render_paragraph(section.empty)
            return [heading, body, _render_paragraph(section.footer)]
        case Checklist() if section.items:
            items = (f"- [{'x' if is_met else ' '}] {_escape(text)}" for is_met, text in section.items)
            return [heading, "\n".join(items)]
    return []


def _escape(value: object) -> str:
    """Return the value as one line with no markup, link, HTML or cell separator. Loadline's commands stay code."""
    parts = _COMMAND.split(" ".join(str(value).split()))
    parts[::2] = [_INLINE_MARKUP.sub(r"\\\g<0>", part) for part in parts[::2]]
    return "".join(parts)


def _render_paragraph(text: str, label: str = "") -> str:
    if label:
        return f"**{_escape(label)}.** {_escape(text)}"
    return _BLOCK_MARKER.sub(r"\g<0>\\", _escape(text))  # or it could start a list or a horizontal rule


def _render_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    header, *body = (f"| {' | '.join(map(_escape, cells))} |" for cells in (headings, *rows))
    return "\n".join([header, "|" + "---|" * len(headings), *body])

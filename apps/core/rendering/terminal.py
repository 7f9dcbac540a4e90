"""Render sections, lines and tables for the terminal, with Rich."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from apps.core.rendering.formats import escape_unprintable
from apps.core.rendering.sections import NOTHING, Banner, Checklist, Facts, Highlight, Section, Table
from apps.core.states import Colour

TerminalOutput = Iterator[Text | RichTable]
JsonDocument = Mapping[str, Any]

_STYLES = {Colour.SUCCESS: "green", Colour.WARNING: "yellow", Colour.DANGER: "red"}
_QUANTITY = re.compile(rf"[-+]?\d[\d,.]*(%| \S+)?|{NOTHING}")


def line(text: object = "", style: str = "") -> Text:
    """Return the value as literal text: Rich reads no markup in it, and the terminal no escape sequence."""
    if isinstance(text, Highlight):
        style = _STYLES.get(text.colour, style)
    return Text(escape_unprintable(str(text)), style)


def fact(label: str, value: object, style: str = "") -> Text:
    return Text.assemble(line(f"{label}: ", "bold"), line(value, style))


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> TerminalOutput:
    """Yield a table with its title, or nothing if it has no rows. A column named `>Name` is right-aligned."""
    if (rendered := _build_table(columns, rows)).rows:
        yield from (line(title, "bold"), rendered, line())


def _build_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> RichTable:
    rendered = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        heading = line(name.removeprefix(">"))
        rendered.add_column(heading, justify="right" if name.startswith(">") else "left", overflow="fold")
    for row in rows:
        rendered.add_row(*(cell if isinstance(cell, Text) else line(cell) for cell in row))
    return rendered


def render_terminal(title: str, sections: Iterable[Section]) -> TerminalOutput:
    """Yield the title and the sections, with a blank line between each two."""
    if title:
        yield line(title, "bold")
    blocks = [list(_render_section(section)) for section in sections]
    for number, block in enumerate(filter(None, blocks)):
        if number or title:
            yield line()
        yield from block


def _render_section(section: Section) -> TerminalOutput:
    heading = [line(section.title, "bold")] if section.title else []
    indent = "  " if section.title else ""
    match section:
        case Banner():
            style, lines = _STYLES.get(section.colour, ""), section.text.split("\n")
            if section.title and ":" not in section.title and len(lines) == 1:
                yield fact(section.title, section.text, style)
            else:
                yield from heading
                yield from (line(indent + text, style) for text in lines)
            advice = section.advice and f"What to do: {section.advice}"
            yield from (line(indent + text) for text in (advice, section.note) if text)
        case Facts():
            yield from heading
            yield from (line(f"{indent}{name}: ") + line(value) for name, value in section.values.items())
            if section.footer:
                yield line(indent + section.footer, "dim")
        case Table() if (section.rows or section.empty) and not section.is_folded:
            yield from (*heading, _render_table(section) if section.rows else line(section.empty))
            if section.footer:
                yield line(section.footer, "dim")
        case Checklist() if section.items:
            yield from heading
            yield from (line(f"{indent}{'met' if is_met else 'not yet':<9}{text}") for is_met, text in section.items)


def _render_table(section: Table) -> RichTable:
    names, columns = [], []
    for name, *cells in zip(section.headings, *(row.cells for row in section.rows), strict=True):
        if name not in section.minor_columns:
            names.append(f">{name}" if all(_QUANTITY.fullmatch(str(cell)) for cell in cells) else name)
            columns.append(cells)
    return _build_table(names, zip(*columns, strict=True))

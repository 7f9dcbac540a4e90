"""Lines and tables on the command line."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from apps.core.rendering.formats import escape_unprintable

TerminalOutput = Iterator[Text | Table]
JsonDocument = Mapping[str, Any]


def line(text: object = "", style: str = "") -> Text:
    """Rich would take the brackets of a plain string for markup, and the terminal would obey an escape."""
    return Text(escape_unprintable(str(text)), style)


def fact(label: str, text: str, style: str = "") -> Text:
    return line(f"{label}: ", "bold") + line(text, style)


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> TerminalOutput:
    """A heading that starts with `>` is that of figures. No rows, no table."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        made.add_column(name.removeprefix(">"), justify="right" if name.startswith(">") else "left", overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else line(cell) for cell in row))
    if made.rows:
        yield from (line(title, "bold"), made, line())

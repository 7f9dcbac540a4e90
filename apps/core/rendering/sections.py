"""The sections that reports and console pages are built from.

`html`, `terminal` and `markdown` render them. Titles and values are plain text, which each renderer escapes. The
console may also pass safe HTML, since it renders only that format.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from django.utils.html import conditional_escape, format_html, strip_tags
from django.utils.safestring import SafeString, mark_safe

from apps.core.states import Colour

NOTHING = "—"


class Highlight(str):
    """A table cell or a fact's value that HTML and the terminal show in a colour."""

    colour: Colour

    def __new__(cls, text: str, colour: Colour) -> Self:
        value = super().__new__(cls, text)
        value.colour = colour
        return value

    def __html__(self) -> SafeString:
        return format_html('<span class="ll-label ll-{}">{}</span>', self.colour, str(self))


class Button(NamedTuple):
    """A link in the console, or with `posts` a button that submits a POST request."""

    text: str
    url: str
    posts: bool = False
    style: str = ""


@dataclass
class Section:
    template: ClassVar[str]
    """Renders the section as HTML, from the context variable `section`."""
    title: str


@dataclass
class Facts(Section):
    """Names and their values."""

    template = "sections/facts.html"
    values: Mapping[str, object]
    footer: str = ""


class Row(NamedTuple):
    key: Any
    """Identifies the row, so that a live page keeps its elements when rows are inserted above it."""
    cells: Sequence[Any]


@dataclass
class Table(Section):
    template = "sections/table.html"
    headings: Sequence[str]
    rows: Sequence[Row]
    empty: str = ""
    """The text to show if there are no rows."""
    buttons: Sequence[Button] = ()
    footer: str = ""
    is_folded: bool = False
    """Marks fine detail, which the console collapses and the terminal leaves out."""
    minor_columns: Collection[str] = ()
    """The headings of columns that the terminal leaves out, to fit in 80 characters."""

    @classmethod
    def from_dicts(cls, title: str, rows: Sequence[Mapping[str, object]], footer: str = "", **options: Any) -> Self:
        """Build a table from rows that all have the same keys, which become its headings."""
        numbered = [Row(number, list(row.values())) for number, row in enumerate(rows)]
        return cls(title, list(rows[0]) if rows else [], numbered, footer=footer, **options)

    def body(self) -> str:
        """Return the rows as HTML. A template's loop over the cells would take most of a list page's time."""
        headings = [conditional_escape(heading) for heading in self.headings]
        starts = [f'<td data-heading="{strip_tags(heading)}">' for heading in headings]
        parts = []
        for row in self.rows:
            parts.append(f'<tr data-key="{conditional_escape(row.key)}">')
            for start, cell in zip(starts, row.cells, strict=True):
                parts += ['<td class="ll-none">' if cell == NOTHING else start, conditional_escape(cell), "</td>"]
            parts.append("</tr>")
        return mark_safe("".join(parts))


@dataclass
class Banner(Section):
    """One or more lines of text under a title."""

    template = "sections/banner.html"
    text: str
    colour: Colour = Colour.NEUTRAL
    note: str = ""
    advice: str = ""


@dataclass
class Checklist(Section):
    template = "sections/checklist.html"
    items: Sequence[tuple[bool, str]]
    """Whether each condition is met, and its description."""


@dataclass(frozen=True)
class Chart:
    title: str
    svg: SafeString
    legend: SafeString


@dataclass
class Charts(Section):
    """Only HTML shows charts, so a report should have their figures in a table too."""

    template = "sections/charts.html"
    charts: Sequence[Chart]

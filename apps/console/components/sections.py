"""The parts that pages are put together from. Each has a template of its name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from django.utils.html import conditional_escape, strip_tags
from django.utils.safestring import mark_safe

from apps.capacity.reports.charts import Chart
from apps.core.states import Colour

NOTHING = "—"


class Button(NamedTuple):
    """Leads to a form, or with `posts` acts at once."""

    text: str
    url: str
    posts: bool = False
    style: str = ""


@dataclass
class Section:
    template: ClassVar[str]
    title: str


@dataclass
class Facts(Section):
    template = "console/sections/facts.html"
    values: dict[str, object]
    footer: str = ""


class Row(NamedTuple):
    key: Any
    """Lets a live page keep the row's elements when others arrive above it."""
    cells: Sequence[Any]


@dataclass
class Table(Section):
    template = "console/sections/table.html"
    headings: Sequence[str]
    rows: Sequence[Row]
    empty: str = ""
    buttons: Sequence[Button] = ()
    footer: str = ""
    is_folded: bool = False

    def body(self) -> str:
        """Made here, since a template's loop over every cell costs more than all the rest of a list."""
        headings = [conditional_escape(it) for it in self.headings]
        starts = [f'<td data-heading="{strip_tags(it)}">' for it in headings]
        parts = []
        for row in self.rows:
            parts.append(f'<tr data-key="{conditional_escape(row.key)}">')
            for start, cell in zip(starts, row.cells, strict=True):
                parts += ['<td class="ll-none">' if cell == NOTHING else start, conditional_escape(cell), "</td>"]
            parts.append("</tr>")
        return mark_safe("".join(parts))


@dataclass
class Charts(Section):
    template = "console/sections/charts.html"
    charts: Sequence[Chart]


@dataclass
class Banner(Section):
    template = "console/sections/banner.html"
    text: str
    colour: Colour = Colour.NEUTRAL
    note: str = ""
    advice: str = ""


@dataclass
class Code(Section):
    template = "console/sections/code.html"
    text: str
    footer: str = ""
    can_copy: bool = False


class File(NamedTuple):
    name: str
    url: str
    content_type: str
    bytes: int
    is_image: bool
    text: str = ""
    """The start of a file that is text."""


@dataclass
class Files(Section):
    template = "console/sections/files.html"
    files: Sequence[File]


class Pane(NamedTuple):
    title: str
    file: File | None
    text: str
    """The start of the file, or why there is none."""


@dataclass
class SideBySide(Section):
    template = "console/sections/side_by_side.html"
    panes: Sequence[Pane]
    footer: str

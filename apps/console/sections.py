"""The parts that pages are put together from. Each has a template of its name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from apps.capacity.charts import Chart
from apps.core.states import Colour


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
    key: object
    """Lets a live page keep the row's elements when others arrive above it."""
    cells: Sequence[object]


@dataclass
class Table(Section):
    template = "console/sections/table.html"
    headings: Sequence[str]
    rows: Sequence[Row]
    empty: str = ""
    buttons: Sequence[Button] = ()
    footer: str = ""
    is_folded: bool = False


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


@dataclass
class Code(Section):
    template = "console/sections/code.html"
    text: str


class File(NamedTuple):
    name: str
    url: str
    content_type: str
    bytes: int
    is_image: bool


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

"""The sections that only the console shows: code and files. The common ones are in `apps.core.rendering.sections`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from apps.core.rendering.sections import Section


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
    """The beginning of the file, if it is text."""


@dataclass
class Files(Section):
    template = "console/sections/files.html"
    files: Sequence[File]


class Pane(NamedTuple):
    title: str
    file: File | None
    text: str
    """The beginning of the file, or why there is no file."""


@dataclass
class SideBySide(Section):
    template = "console/sections/side_by_side.html"
    panes: Sequence[Pane]
    footer: str

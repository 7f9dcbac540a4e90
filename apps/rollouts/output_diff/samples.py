"""The inputs and the result of an output comparison."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True)
class OutputFile:
    content_type: str
    data: bytes
    unread_bytes: int = 0
    """The size of the rest of the file, after `data`. Only images and PDFs are read in full."""

    @property
    def media_type(self) -> str:
        return self.content_type.partition(";")[0].strip().lower()

    @property
    def size(self) -> int:
        return len(self.data) + self.unread_bytes


@dataclass(frozen=True)
class OutputSample:
    """The artifacts and result values of one successful job, by name."""

    files: Mapping[str, OutputFile]
    values: Mapping[str, Any]


class Difference(BaseModel):
    """Every role sees this, so it holds numbers and fixed words, and nothing from the page."""

    name: str
    aspect: str
    differs: bool
    summary: str


@dataclass(frozen=True)
class OutputDiff:
    differences: list[Difference]
    """Every aspect that was compared, whether or not it differs."""
    baseline: OutputSample
    """The baseline sample nearest to `candidate`."""
    candidate: OutputSample
    """The most different candidate sample."""
    marked: Mapping[str, OutputFile]
    """For each image, a PNG that marks where it differs and, more faintly, what varies between baseline runs."""

"""What goes into a comparison of output, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True)
class OutputFile:
    content_type: str
    data: bytes
    unread_bytes: int = 0
    """How much of the file follows `data`. Only images and PDFs are read to their end."""

    @property
    def media_type(self) -> str:
        return self.content_type.partition(";")[0].strip().lower()

    @property
    def size(self) -> int:
        return len(self.data) + self.unread_bytes


@dataclass(frozen=True)
class OutputSample:
    """What one successful job gave: its artifacts and its result, by name."""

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
    """Every aspect that was looked at, differing or not."""
    baseline: OutputSample
    """The baseline sample nearest to `candidate`."""
    candidate: OutputSample
    """The most different candidate sample."""
    marked: Mapping[str, OutputFile]
    """For each picture, a PNG that shows where it differs and, fainter, what varies anyway."""

"""The file in which a worker says whose function it is inside, as its agent reads it."""

from contextlib import suppress
from pathlib import Path

FILE_NAME = "running"


def read_marker(folder: Path) -> int | None:
    """The lease whose function has the worker's loop at this moment."""
    with suppress(OSError):
        return int.from_bytes((folder / FILE_NAME).read_bytes()) or None
    return None

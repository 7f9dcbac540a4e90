"""The marker file, in which a worker records whose Python function it is running.

The agent reads it to find the job at fault when a function blocks the worker's event loop.
"""

from contextlib import suppress
from pathlib import Path

FILE_NAME = "running"


def read_marker(folder: Path) -> int | None:
    """Return the id of the lease whose function is running on the worker's event loop now."""
    with suppress(OSError):
        return int.from_bytes((folder / FILE_NAME).read_bytes()) or None
    return None

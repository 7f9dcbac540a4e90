"""Read a file that is named on the command line."""

import sys
from pathlib import Path

from apps.core.errors import Invalid


def read(path: str, max_bytes: int) -> bytes:
    """Read a file, or standard input for `-`. Stop one byte past the limit, so that the caller can detect excess."""
    try:
        if path == "-":
            return sys.stdin.buffer.read(max_bytes + 1)
        with Path(path).open("rb") as file:
            return file.read(max_bytes + 1)
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None

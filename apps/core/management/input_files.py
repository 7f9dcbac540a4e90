"""A file that a command is given."""

import sys
from pathlib import Path

from apps.core.errors import Invalid


def read(path: str, max_bytes: int) -> bytes:
    """`-` is standard input. Reads one byte past the limit at most, so the caller can refuse an endless file."""
    try:
        if path == "-":
            return sys.stdin.buffer.read(max_bytes + 1)
        with Path(path).open("rb") as file:
            return file.read(max_bytes + 1)
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None

"""Write a file atomically, so that a reader never sees part of it."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

TEMPORARY_FILE_PATTERN = ".loadline-*.part"


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    path = path.resolve()  # write through a symbolic link instead of replacing it
    temporary = path.with_name(TEMPORARY_FILE_PATTERN.replace("*", secrets.token_hex(8)))
    try:
        with temporary.open("xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)

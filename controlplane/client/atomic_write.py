"""Files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

TEMPORARY_FILE_PATTERN = ".loadline-*.part"


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    path = path.resolve()  # a link is written through, not replaced
    draft = path.with_name(TEMPORARY_FILE_PATTERN.replace("*", secrets.token_hex(8)))
    try:
        with draft.open("xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

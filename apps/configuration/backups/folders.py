"""Add local files to an archive, and unpack archive entries into a folder."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from apps.configuration.backups.archive import ArchiveEntry, ArchiveWriter, EntryType, read_chunks, validate_entry_name
from apps.core.errors import Invalid


def add_file(writer: ArchiveWriter, entry_type: EntryType, name: str, path: Path, **metadata: Any) -> None:
    executable = bool(path.stat().st_mode & 0o100)
    with path.open("rb") as file:
        writer.add(entry_type, validate_entry_name(name), read_chunks(file), executable=executable, **metadata)


def unpack(entries: Iterable[ArchiveEntry], folder: Path) -> list[ArchiveEntry]:
    """Write the entries into a new, private folder, and return them for their names and metadata."""
    unpacked, links = [], {}
    for entry in entries:
        unpacked.append(entry)
        path = folder / entry.name
        folder.mkdir(0o700, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        if "link" in entry.metadata:
            links[path] = entry.metadata["link"]  # created last, so that no file is written through a link
            continue
        path.touch(0o700 if entry.metadata["executable"] else 0o600, exist_ok=False)
        with path.open("wb") as file:
            file.writelines(entry.content)
            file.flush()
            os.fsync(file)
    for path, target in links.items():
        path.symlink_to(target)
    for path in links:
        if not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
            raise Invalid(f"A backup cannot hold {path.name!r}, a link that leaves its folder.")
    return unpacked

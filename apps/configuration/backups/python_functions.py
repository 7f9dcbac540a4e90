"""Back up and restore the classes' Python functions, from the data folder of the machine that makes the backup."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from django.conf import settings

from apps.configuration.backups import folders
from apps.configuration.backups.archive import ArchiveEntry, ArchiveWriter, EntryType


def _raise(error: OSError) -> None:
    raise error


def _list_files() -> Iterator[Path]:
    for folder, subfolders, names in os.walk(settings.FUNCTIONS, onerror=_raise, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__" and not name.startswith("."))
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names)))


def add_to_archive(writer: ArchiveWriter) -> int:
    paths = list(_list_files()) if settings.FUNCTIONS.is_dir() else []
    for path in paths:
        folders.add_file(writer, EntryType.FUNCTION, path.relative_to(settings.FUNCTIONS).as_posix(), path)
    return len(paths)


def _staging_folder() -> Path:
    return Path(settings.FUNCTIONS).with_suffix(".new")


def stage(entries: Iterable[ArchiveEntry]) -> int:
    return len(folders.unpack(entries, _staging_folder()))


def install_staged() -> Path | None:
    """Move the staged functions into place, or beside any existing ones. Return their folder, if there were any."""
    if not _staging_folder().exists():
        return None
    folder: Path = settings.FUNCTIONS
    if not folder.exists():
        return _staging_folder().rename(folder)
    shutil.rmtree(beside := folder.with_suffix(".restored"), ignore_errors=True)
    return _staging_folder().rename(beside)


def discard_staged() -> None:
    shutil.rmtree(_staging_folder(), ignore_errors=True)

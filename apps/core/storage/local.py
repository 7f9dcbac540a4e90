"""The storage backend for a folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from django.core.files import File
from django.core.files.storage import FileSystemStorage

from apps.core.storage.errors import StorageUnavailable
from apps.core.system.files import sync_to_disk


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        raise StorageUnavailable(error.strerror or type(error).__name__) from error


class DurableStorage(FileSystemStorage):
    """Stores private files, and syncs each to disk before the row that references it is committed."""

    def __init__(self, location: Path) -> None:
        super().__init__(location, file_permissions_mode=0o600, directory_permissions_mode=0o700, allow_overwrite=True)

    @_translate_errors()
    def open(self, name: str, mode: str = "rb") -> File:
        return super().open(name, mode)

    @_translate_errors()
    def listdir(self, path: str) -> tuple[list[str], list[str]]:
        return super().listdir(path)

    @_translate_errors()
    def save(self, name: str | None, content: Any, max_length: int | None = None) -> str:
        name = super().save(name, content, max_length)
        path = Path(self.path(name))
        sync_to_disk(path)
        sync_to_disk(path.parent)
        return name

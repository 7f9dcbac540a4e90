"""The files that rows name, out of one storage and into another, several at a time."""

import contextlib
import shutil
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from tempfile import SpooledTemporaryFile
from typing import IO, TypeVar

from django.core.files import File
from django.core.files.storage import default_storage
from django.db import connection

from apps.configuration.backups.archive import CHUNK_BYTES, ArchiveEntry
from apps.core.storage.errors import StorageUnavailable
from apps.jobs.models import Artifact
from apps.rollouts.models import ComparisonFile

KEY_QUERYSETS = (
    # A measurement discards its trial jobs' files as it goes, and so does a restore.
    Artifact.objects.filter(job__reservation=None).values_list("key"),
    ComparisonFile.objects.values_list("key"),
)
RETRY_DELAYS_S = (1, 3, 10)
"""Between tries. One bad moment of the storage must not cost hours of copying."""
_THREADS = 8
_BATCH_FILES, _BATCH_BYTES = 64, 32 * CHUNK_BYTES

T = TypeVar("T")
R = TypeVar("R")


def list_keys() -> Generator[str, None, None]:
    """Call it in the snapshot. The list outlives that, so copying files keeps no dead row from being vacuumed."""
    statements = [it.order_by().query.sql_with_params() for it in KEY_QUERYSETS]
    cursor = connection.connection.cursor("backup_files", withhold=True, scrollable=False)
    cursor.itersize = 2000
    cursor.execute(" UNION ALL ".join(text for text, _ in statements), [it for _, its in statements for it in its])

    def keys() -> Generator[str, None, None]:
        with cursor:
            yield from (key for (key,) in cursor)

    return keys()


def _call_with_retries(step: Callable[[T], R], item: T) -> R:
    for pause_s in RETRY_DELAYS_S:
        with contextlib.suppress(StorageUnavailable):
            return step(item)
        time.sleep(pause_s)
    return step(item)


def _map_in_threads(step: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """In order, and never far ahead of the caller. No step is still running once this has ended."""
    pool = ThreadPoolExecutor(_THREADS)
    begun: deque[Future[R]] = deque()
    try:
        for item in items:
            begun.append(pool.submit(_call_with_retries, step, item))
            if len(begun) >= 2 * _THREADS:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _fetch(key: str) -> tuple[str, IO[bytes] | None]:
    try:
        stored = default_storage.open(key)
    except FileNotFoundError:
        return key, None
    with stored, contextlib.ExitStack() as unless_whole:
        copy = unless_whole.enter_context(SpooledTemporaryFile(CHUNK_BYTES))
        shutil.copyfileobj(stored, copy)
        unless_whole.pop_all()
    copy.seek(0)
    return key, copy


def fetch(keys: Iterable[str]) -> Iterator[tuple[str, IO[bytes] | None]]:
    """None for a file that the storage does not have."""
    return _map_in_threads(_fetch, keys)


class _NonClosingFile(File):
    def close(self) -> None:
        """boto3 closes what it has sent, and a second try needs it again."""


def _save(named: tuple[str, IO[bytes]]) -> None:
    key, copy = named
    copy.seek(0)
    default_storage.save(key, _NonClosingFile(copy))


def store(entries: Iterable[ArchiveEntry], announce: Callable[[list[str]], None]) -> int:
    """Announces each key before its file is written. Gives the number of files."""
    count, entries = 0, iter(entries)
    while True:
        with contextlib.ExitStack() as stack:
            batch: list[tuple[str, IO[bytes]]] = []
            size = 0
            while len(batch) < _BATCH_FILES and size < _BATCH_BYTES and (entry := next(entries, None)):
                copy = stack.enter_context(SpooledTemporaryFile(CHUNK_BYTES))
                size += sum(map(copy.write, entry.content))
                batch.append((entry.name, copy))
            if not batch:
                return count
            announce([key for key, _ in batch])
            count += len(list(_map_in_threads(_save, batch)))


def delete(keys: Iterable[str]) -> None:
    deque(_map_in_threads(default_storage.delete, keys), maxlen=0)


def find_any_file(folder: str = "") -> str | None:
    """The name of some file in the storage. What a file system keeps at the top of a mount does not count."""
    try:
        folders, names = default_storage.listdir(folder)
    except FileNotFoundError:
        return None
    found = (folder + name for name in names if name and not name.startswith("."))
    deeper = (find_any_file(f"{folder}{it}/") for it in folders if it != "lost+found" and not it.startswith("."))
    return next(found, None) or next(filter(None, deeper), None)

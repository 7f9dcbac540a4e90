"""Copy the stored files that database rows refer to into and out of a backup, several at a time."""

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
    # The files of trial jobs are left out: both a measurement and a restore delete them.
    Artifact.objects.filter(job__reservation=None).values_list("key"),
    ComparisonFile.objects.values_list("key"),
)
RETRY_DELAYS_S = (1, 3, 10)
"""A brief storage outage must not abort hours of copying."""
_THREADS = 8
_BATCH_FILES, _BATCH_BYTES = 64, 32 * CHUNK_BYTES

T = TypeVar("T")
R = TypeVar("R")


def list_keys() -> Generator[str, None, None]:
    """Return the keys of all files. Call it inside the snapshot."""
    first, *others = (queryset.order_by() for queryset in KEY_QUERYSETS)
    # WITH HOLD lets the snapshot end before the files are copied, so that it does not block vacuum.
    cursor = connection.connection.cursor("backup_files", withhold=True, scrollable=False)
    cursor.itersize = 2000
    cursor.execute(*first.union(*others, all=True).query.sql_with_params())

    def keys() -> Generator[str, None, None]:
        with cursor:
            yield from (key for (key,) in cursor)

    return keys()


def _call_with_retries(function: Callable[[T], R], item: T) -> R:
    for delay_s in RETRY_DELAYS_S:
        with contextlib.suppress(StorageUnavailable):
            return function(item)
        time.sleep(delay_s)
    return function(item)


def _map_in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results in order, with a bounded number in flight. No call is still running when this returns."""
    pool = ThreadPoolExecutor(_THREADS)
    futures: deque[Future[R]] = deque()
    try:
        for item in items:
            futures.append(pool.submit(_call_with_retries, function, item))
            if len(futures) >= 2 * _THREADS:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _fetch(key: str) -> tuple[str, IO[bytes] | None]:
    try:
        stored = default_storage.open(key)
    except FileNotFoundError:
        return key, None
    with stored, contextlib.ExitStack() as close_on_error:
        copy = close_on_error.enter_context(SpooledTemporaryFile(CHUNK_BYTES))
        shutil.copyfileobj(stored, copy)
        close_on_error.pop_all()
    copy.seek(0)
    return key, copy


def fetch(keys: Iterable[str]) -> Iterator[tuple[str, IO[bytes] | None]]:
    """Yield each key with a temporary copy of its file, or with None if the file is missing."""
    return _map_in_threads(_fetch, keys)


class _NonClosingFile(File):
    def close(self) -> None:
        """Do nothing. boto3 closes a file after sending it, and a retry needs it open."""


def _save(item: tuple[str, IO[bytes]]) -> None:
    key, copy = item
    copy.seek(0)
    default_storage.save(key, _NonClosingFile(copy))


def store(entries: Iterable[ArchiveEntry], record_keys: Callable[[list[str]], None]) -> int:
    """Save the files and return their number. `record_keys` gets each batch's keys before its files are written."""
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
            record_keys([key for key, _ in batch])
            count += len(list(_map_in_threads(_save, batch)))


def delete(keys: Iterable[str]) -> None:
    deque(_map_in_threads(default_storage.delete, keys), maxlen=0)


def find_any_file(folder: str = "") -> str | None:
    """Return the key of any file in the storage, ignoring hidden files and `lost+found`."""
    try:
        folders, names = default_storage.listdir(folder)
    except FileNotFoundError:
        return None
    keys = (folder + name for name in names if name and not name.startswith("."))
    subfolders = (f"{folder}{name}/" for name in folders if name != "lost+found" and not name.startswith("."))
    return next(keys, None) or next(filter(None, map(find_any_file, subfolders)), None)

"""Keeping stored files in place while a backup copies those that its snapshot names."""

import contextlib
from collections.abc import Iterator

from django.db import connection

from apps.core.db import raw_sql
from apps.core.errors import Conflict

_BACKUP_LOCK, _DELETION_LOCK = int.from_bytes(b"backup"), int.from_bytes(b"removal")


def _call(function: str, lock: int) -> bool:
    return bool(raw_sql.fetch_value(f"SELECT {function}(%s)", [lock]))


def may_delete_files() -> bool:
    """Ask in the transaction that deletes files and their rows. A backup that starts meanwhile waits for its end."""
    assert connection.in_atomic_block
    return _call("pg_try_advisory_xact_lock_shared", _DELETION_LOCK)


@contextlib.contextmanager
def block_deletions() -> Iterator[None]:
    """Closes the connection on leaving. The locks are its own, so they also go with a backup that is killed."""
    try:
        if not _call("pg_try_advisory_lock", _BACKUP_LOCK):
            raise Conflict("Another backup of this system is running. Wait for it to end.")
        _call("pg_advisory_lock", _DELETION_LOCK)
        yield
    finally:
        connection.close()

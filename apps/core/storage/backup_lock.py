"""Advisory locks that prevent the deletion of stored files while a backup copies them."""

import contextlib
from collections.abc import Iterator

from django.db import connection

from apps.core.db import raw_sql
from apps.core.errors import Conflict

_BACKUP_LOCK, _DELETION_LOCK = int.from_bytes(b"backup"), int.from_bytes(b"removal")


def _call(function: str, lock: int) -> bool:
    return bool(raw_sql.fetch_value(f"SELECT {function}(%s)", [lock]))


def may_delete_files() -> bool:
    """Return false while a backup is running. A backup that starts later waits for the caller's transaction to end."""
    assert connection.in_atomic_block
    return _call("pg_try_advisory_xact_lock_shared", _DELETION_LOCK)


@contextlib.contextmanager
def block_deletions() -> Iterator[None]:
    """Block the deletion of files during a backup, and close the database connection on exit.

    The locks belong to the session, so they are also released if the backup is killed.
    """
    try:
        if not _call("pg_try_advisory_lock", _BACKUP_LOCK):
            raise Conflict("Another backup of this system is running. Wait for it to end.")
        _call("pg_advisory_lock", _DELETION_LOCK)
        yield
    finally:
        connection.close()

"""Record what a restore writes, so that an unfinished one can be undone.

A restore is not one transaction: files are not transactional, and a migration may be non-atomic. The journal is a
table, which the restore's last commit drops.
"""

import uuid
from collections.abc import Iterator

from django.core.files.storage import default_storage
from django.db import transaction

from apps.configuration import sql
from apps.configuration.backups import browser_builds, python_functions, stored_files, unfinished_restore
from apps.core.errors import Conflict
from apps.core.storage import marker as storage_marker


def begin() -> uuid.UUID:
    """Create the journal, and return the storage's new marker. Raise Conflict if the system is not empty."""
    objects = sql.run(sql.SCHEMA_OBJECTS)
    if table := next((name for kind, name in objects if kind == "table"), None):
        raise Conflict(
            f"Restore goes only into an empty system, and this database has the table {table}. Name a new data folder "
            "in LOADLINE_DATA, or a new database in LOADLINE_DATABASE_URL, and restore before any other command."
        )
    if name := stored_files.find_any_file():
        raise Conflict(
            f"Restore goes only into an empty system, and this storage has the file {name[:200]!r}. Name a new data "
            "folder in LOADLINE_DATA, or an empty folder, bucket or prefix in LOADLINE_STORAGE_URL."
        )
    mark = uuid.uuid4()
    with transaction.atomic():
        sql.run(sql.CREATE_JOURNAL)
        sql.run(sql.INSERT_JOURNAL_START, mark, [" ".join(row) for row in objects])
    storage_marker.write(mark)
    return mark


def record_keys(keys: list[str]) -> None:
    sql.run(sql.INSERT_JOURNAL_KEYS, keys)


def close() -> None:
    sql.run(sql.DROP_JOURNAL)


def _iter_recorded_keys() -> Iterator[str]:
    last_id = 0
    while rows := sql.run(sql.JOURNAL_KEYS_AFTER, last_id):
        yield from (key for _, keys in rows for key in keys)
        last_id = rows[-1][0]


def undo() -> None:
    """Remove what an unfinished restore wrote, and nothing else. This can safely be interrupted and repeated."""
    if not unfinished_restore.exists():
        return
    [(mark, existing)] = sql.run(sql.JOURNAL_START)
    current_mark = storage_marker.read()
    # The setting may name another storage by now, even that of the original system, whose files have the same names.
    if current_mark == mark.hex.encode():
        stored_files.delete(_iter_recorded_keys())
    if current_mark in (mark.hex.encode(), b""):  # a full disk leaves the marker empty
        default_storage.delete(storage_marker.NAME)
    python_functions.discard_staged()
    browser_builds.discard_staged()
    with transaction.atomic():
        for kind, name in sql.run(sql.SCHEMA_OBJECTS):
            if f"{kind} {name}" not in existing:
                sql.run(sql.DROP_OBJECT.format(type=kind, identity=name))

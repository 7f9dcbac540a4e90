"""Record what a restore writes, so that an unfinished one can be undone.

A restore is not one transaction: files are not transactional, and a migration may be non-atomic. The journal is a
table, which the restore's last commit drops.
"""

import uuid
from collections.abc import Iterator

from django.core.files.storage import default_storage
from django.db import transaction

from apps.configuration.backups import browser_builds, python_functions, stored_files, unfinished_restore
from apps.configuration.backups.tables import run
from apps.configuration.backups.unfinished_restore import TABLE
from apps.core.errors import Conflict
from apps.core.storage import marker as storage_marker

_OBJECTS = """
    SELECT object.type, object.identity
    FROM pg_depend own, pg_identify_object(own.classid, own.objid, 0) AS object
    WHERE own.refclassid = 'pg_namespace'::regclass AND own.refobjid = to_regnamespace(quote_ident(current_schema()))
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (own.classid, own.objid, 'e'))
    ORDER BY object.identity
"""


def begin() -> uuid.UUID:
    """Create the journal, and return the storage's new marker. Raise Conflict if the system is not empty."""
    objects = run(_OBJECTS)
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
        run(f"CREATE TABLE {TABLE} (id serial PRIMARY KEY, mark uuid, there_before text[], keys text[])")
        run(f"INSERT INTO {TABLE} (mark, there_before) VALUES (%s, %s)", mark, [" ".join(row) for row in objects])
    storage_marker.write(mark)
    return mark


def record_keys(keys: list[str]) -> None:
    run(f"INSERT INTO {TABLE} (keys) VALUES (%s)", keys)


def close() -> None:
    run(f"DROP TABLE {TABLE}")


def _iter_recorded_keys() -> Iterator[str]:
    last_id = 0
    while rows := run(f"SELECT id, keys FROM {TABLE} WHERE id > %s AND mark IS NULL ORDER BY id LIMIT 100", last_id):
        yield from (key for _, keys in rows for key in keys)
        last_id = rows[-1][0]


def undo() -> None:
    """Remove what an unfinished restore wrote, and nothing else. This can safely be interrupted and repeated."""
    if not unfinished_restore.exists():
        return
    [(mark, existing)] = run(f"SELECT mark, there_before FROM {TABLE} WHERE mark IS NOT NULL")
    current_mark = storage_marker.read()
    # The setting may name another storage by now, even that of the original system, which uses the same keys.
    if current_mark == mark.hex.encode():
        stored_files.delete(_iter_recorded_keys())
    if current_mark in (mark.hex.encode(), b""):  # a full disk leaves the marker empty
        default_storage.delete(storage_marker.NAME)
    python_functions.discard_staged()
    browser_builds.discard_staged()
    with transaction.atomic():
        for kind, name in run(_OBJECTS):
            if f"{kind} {name}" not in existing:
                run(f"DROP {kind} IF EXISTS {name} CASCADE")

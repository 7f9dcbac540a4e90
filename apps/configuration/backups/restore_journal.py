"""What an unfinished restore has written, kept in a table that is dropped by the commit that finishes it.

A restore is not one transaction, since files are outside any, and a migration may have to be.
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
    """Refuses a system that is not empty. Gives the storage's new mark."""
    there = run(_OBJECTS)
    if table := next((name for kind, name in there if kind == "table"), None):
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
        run(f"INSERT INTO {TABLE} (mark, there_before) VALUES (%s, %s)", mark, [" ".join(it) for it in there])
    storage_marker.write(mark)
    return mark


def record_keys(keys: list[str]) -> None:
    run(f"INSERT INTO {TABLE} (keys) VALUES (%s)", keys)


def close() -> None:
    run(f"DROP TABLE {TABLE}")


def _iter_recorded_keys() -> Iterator[str]:
    last = 0
    while rows := run(f"SELECT id, keys FROM {TABLE} WHERE id > %s AND mark IS NULL ORDER BY id LIMIT 100", last):
        yield from (key for _, keys in rows for key in keys)
        last = rows[-1][0]


def undo() -> None:
    """Removes what an unfinished restore wrote, and nothing else. It can be interrupted too."""
    if not unfinished_restore.exists():
        return
    [(mark, there_before)] = run(f"SELECT mark, there_before FROM {TABLE} WHERE mark IS NOT NULL")
    found = storage_marker.read()
    # By now the setting may name another storage, even that of the system which has the same files in use.
    if found == mark.hex.encode():
        stored_files.delete(_iter_recorded_keys())
    if found in (mark.hex.encode(), b""):  # a full disk leaves an empty one
        default_storage.delete(storage_marker.NAME)
    python_functions.discard_staged()
    browser_builds.discard_staged()
    with transaction.atomic():
        for kind, name in run(_OBJECTS):
            if f"{kind} {name}" not in there_before:
                run(f"DROP {kind} IF EXISTS {name} CASCADE")

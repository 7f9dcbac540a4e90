"""Restore a backup into an empty system: build its schema, load its rows and files, then apply later migrations."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction

from apps.configuration.backups import (
    browser_builds,
    create_backup,
    post_restore,
    python_functions,
    restore_journal,
    stored_files,
    tables,
    unfinished_restore,
)
from apps.configuration.backups.archive import ArchiveReader, BackupDamaged, BackupHeader, EntryType, SystemKeys
from apps.core.db import connections
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Forbidden
from apps.core.events import event_log
from apps.core.rendering.formats import pluralize
from apps.core.storage import marker as storage_marker

logger = logging.getLogger(__name__)


class OpenedBackup:
    """A backup that is open for reading. Opening checks its format, keys and migrations, and needs no database."""

    def __init__(self, source: IO[bytes], keys: SystemKeys | Callable[[BackupHeader], SystemKeys]) -> None:
        reader = ArchiveReader(source, keys)
        self.header, self.keys, self.entries = reader.header, reader.keys, reader.entries()
        if (first := next(self.entries, None)) is None or first.type != EntryType.MANIFEST:
            raise BackupDamaged("it has no manifest")
        self.manifest = create_backup.Manifest.model_validate_json(b"".join(first.content))
        tables.require_known_migrations(self.manifest.migrations, self.header.loadline)

    def require_admin(self, name: str) -> None:
        if name not in self.manifest.admins:
            admins = ", ".join(sorted(self.manifest.admins))
            raise Forbidden(f"Only an admin of the backed-up system restores it. Add --as with one of: {admins}.")

    def verify(self) -> Counter[EntryType]:
        """Read and authenticate the rest of the file, and return the number of entries of each type."""
        return Counter(entry.type for entry in self.entries)


@dataclass
class RestoreResult:
    rows: int = 0
    files: int = 0
    functions: int = 0
    functions_in: Path | None = None
    lacking_releases: list[str] = field(default_factory=list)
    cleanup: post_restore.CleanupResult = field(default_factory=post_restore.CleanupResult)


def restore(
    backup: OpenedBackup,
    actor_name: str,
    *,
    takes_over: bool,
    report_progress: Callable[[str], None],
    save_keys: Callable[[], list[Path]],
) -> RestoreResult:
    """Restore the backup, or undo it on failure. Hold the schema lock. `save_keys` returns the files it creates."""
    with connections.no_query_timeout():
        tables.configure_session()
        restore_journal.undo()
        key_files = []
        try:
            mark = restore_journal.begin()
            # Save the keys first. Otherwise, after a crash, the next command would generate new ones.
            key_files = save_keys()
            result = _load(backup, report_progress)
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
            actor = get_by_name(User.objects.all(), actor_name, "--as")
            create_backup.require_admin(actor)
            result.cleanup = post_restore.clean_up(actor, takes_over=takes_over)
            with transaction.atomic():
                storage_marker.adopt(actor, mark)
                data = {"as_of": backup.header.created_at, "version": backup.header.loadline, "took_over": takes_over}
                event_log.record("system.restored", "loadline", actor=actor, wake=False, files=result.files, **data)
                result.lacking_releases = browser_builds.get_missing_releases()
                result.functions_in = python_functions.install_staged()
                restore_journal.close()
        except BaseException:
            _undo(key_files)
            raise
    return result


def _load(backup: OpenedBackup, report_progress: Callable[[str], None]) -> RestoreResult:
    result, to_load = RestoreResult(), dict(backup.manifest.tables)
    tables.build_schema(backup.manifest.migrations)
    for entry_type, entries in itertools.groupby(backup.entries, lambda entry: entry.type):
        if entry_type == EntryType.TABLE:
            with tables.bulk_load(to_load):
                result.rows += sum(tables.load(entry.name, to_load.pop(entry.name), entry.content) for entry in entries)
            report_progress(f"Loaded {pluralize(result.rows, 'row')}.")
        elif entry_type == EntryType.FILE:
            result.files += stored_files.store(entries, restore_journal.record_keys)
        elif entry_type == EntryType.FUNCTION:
            result.functions += python_functions.stage(entries)
        elif entry_type == EntryType.BROWSER:
            browser_builds.install(entries)
    if to_load:
        raise BackupDamaged(f"it lacks the table {min(to_load)}")
    return result


def _undo(key_files: list[Path]) -> None:
    try:
        connection.close()  # it may be in the middle of a statement
        tables.configure_session()
        if unfinished_restore.exists():  # otherwise the last commit succeeded, and the system needs its keys
            restore_journal.undo()
            for file in key_files:
                file.unlink()
    except Exception as error:
        logger.warning("Could not undo the failed restore (%s). The next restore will undo it.", error)

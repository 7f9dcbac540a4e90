"""Writing a backup of a system that goes on working."""

import contextlib
import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from pydantic import BaseModel

from apps.configuration.backups import browser_builds, history, python_functions, stored_files, tables
from apps.configuration.backups.archive import ArchiveWriter, BackupHeader, EntryType, read_chunks, validate_entry_name
from apps.configuration.backups.history import KeySource
from apps.core.db import clock, connections
from apps.core.events import event_log
from apps.core.models import Installation
from apps.core.rendering.formats import pluralize
from apps.core.storage import backup_lock
from apps.core.storage import marker as storage_marker
from apps.fleet import encryption_keys
from apps.policies import permissions
from apps.rollouts.releases import local_builds


class Manifest(BaseModel):
    migrations: list[tables.Migration]
    tables: dict[str, tables.TableSchema]
    admins: list[str]
    """So that a restore as anyone else is refused before it has begun."""


@dataclass
class BackupResult:
    header: BackupHeader
    key_source: KeySource
    key_fingerprints: list[str]
    keys_confirmed: bool
    rows: int = 0
    files: int = 0
    missing_files: int = 0
    """Rows name them, and the storage had lost them before the backup."""
    functions: int = 0
    releases: list[str] = field(default_factory=list)
    """Whose browsers it holds."""
    releases_left_out: list[str] = field(default_factory=list)
    bytes: int = 0

    @property
    def is_success(self) -> bool:
        return history.is_success(self.key_source, self.keys_confirmed)


def require_admin(actor: User) -> None:
    permissions.require(permissions.is_admin(actor), "Only an admin makes or restores a backup.")


def write(
    actor: User,
    out: IO[bytes],
    key_locations: list[str],
    *,
    with_browsers: bool,
    report_progress: Callable[[str], None],
    passphrase: str | None = None,
) -> BackupResult:
    require_admin(actor)
    storage_marker.verify(may_be_first=settings.ONE_MACHINE)  # in another storage, every file would seem to be missing
    with connections.no_query_timeout(), contextlib.ExitStack() as stack:
        tables.configure_session()
        stack.enter_context(backup_lock.block_deletions())
        with tables.snapshot():
            writer, made = _start_archive(out, key_locations, passphrase)
            described = {name: tables.describe(name) for name in tables.get_table_names()}
            admins = [it.username for it in User.objects.filter(is_superuser=True) if permissions.is_admin(it)]
            manifest = Manifest(migrations=tables.get_applied_migrations(), tables=described, admins=admins)
            writer.add(EntryType.MANIFEST, "manifest", [manifest.model_dump_json().encode()])
            for name, table in described.items():
                dump = tables.TableDump(name, table)
                # Closed here, since a COPY that is left open would block the rollback.
                with contextlib.closing(dump.content()) as content:
                    writer.add(EntryType.TABLE, name, content)
                made.rows += dump.rows
            listed, releases = stored_files.list_keys(), local_builds.get_needed_releases()
        report_progress(f"Copied {pluralize(made.rows, 'row')}. Copying the files.")
        for key, copy in stored_files.fetch(stack.enter_context(contextlib.closing(listed))):
            if copy is None:
                made.missing_files += 1
                continue
            with copy:
                writer.add(EntryType.FILE, validate_entry_name(key), read_chunks(copy))
            made.files += 1
        tables.run("SELECT")  # had the connection been lost, retention would have been free to take files
    made.functions = python_functions.add_to_archive(writer)
    made.releases = browser_builds.add_to_archive(writer, releases if with_browsers else [])
    made.releases_left_out = [it.name for it in releases if it.name not in made.releases]
    writer.finish()
    made.bytes = writer.bytes
    return made


def _start_archive(
    out: IO[bytes], keys_are_in: list[str], passphrase: str | None
) -> tuple[ArchiveWriter, BackupResult]:
    encryption_keys.require_can_decrypt(installation := Installation.objects.get())
    held = history.get_current_keys()
    newest = encryption_keys.fingerprint([*held.encryption, held.secret][0])
    header = BackupHeader(
        loadline=importlib.metadata.version("loadline-control-plane"),
        created_at=clock.now(),
        secret_key=installation.secret_key,
        encryption_keys=list(dict.fromkeys([newest, *installation.keys_in_use])),
        keys_were_in=keys_are_in,
        encrypted_keys=None if passphrase is None else held.encrypt(passphrase),
    )
    key_source = KeySource.PASSPHRASE if header.encrypted_keys else history.get_current_key_source()
    fingerprints = history.get_fingerprints(held)
    return ArchiveWriter(out, header, held), BackupResult(
        header, key_source, fingerprints, history.are_confirmed(fingerprints)
    )


@transaction.atomic
def log(actor: User, made: BackupResult) -> None:
    """Log the backup, once the file is in its place."""
    event_log.record(
        history.BACKED_UP if made.is_success else history.UNCONFIRMED,
        "loadline",
        actor=actor,
        as_of=made.header.created_at,
        rows=made.rows,
        files=made.files,
        missing_files=made.missing_files,
        bytes=made.bytes,
        key_source=made.key_source,
        key_fingerprints=made.key_fingerprints,
    )

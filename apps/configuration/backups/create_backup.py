"""Write a backup while the system keeps running."""

import contextlib
import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from pydantic import BaseModel

from apps.configuration import sql
from apps.configuration.backups import browser_builds, history, python_functions, stored_files, tables
from apps.configuration.backups.archive import ArchiveWriter, BackupHeader, EntryType, read_chunks, validate_entry_name
from apps.core.db import clock, connections
from apps.core.events import event_log
from apps.core.models import Installation
from apps.core.rendering.formats import pluralize
from apps.core.storage import backup_lock, marker
from apps.fleet import encryption_keys
from apps.policies import permissions
from apps.rollouts.releases import local_builds


class Manifest(BaseModel):
    migrations: list[tables.Migration]
    tables: dict[str, tables.TableSchema]
    admins: list[str]
    """Lets a restore by anyone else be refused before it writes anything."""


@dataclass
class BackupResult:
    header: BackupHeader
    key_source: history.KeySource
    key_fingerprints: list[str]
    keys_confirmed: bool
    rows: int = 0
    files: int = 0
    missing_files: int = 0
    """Files that rows refer to, but that the storage had already lost."""
    functions: int = 0
    releases: list[str] = field(default_factory=list)
    """The releases whose browser builds are in the backup."""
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
    # With the wrong storage, every file would seem to be missing.
    marker.verify(may_be_first=settings.ONE_MACHINE)
    with connections.no_query_timeout(), contextlib.ExitStack() as stack:
        tables.configure_session()
        stack.enter_context(backup_lock.block_deletions())
        with tables.snapshot():
            writer, result = _start_archive(out, key_locations, passphrase)
            schemas = {name: tables.describe(name) for name in tables.get_table_names()}
            admins = [user.username for user in User.objects.filter(is_superuser=True) if permissions.is_admin(user)]
            manifest = Manifest(migrations=tables.get_applied_migrations(), tables=schemas, admins=admins)
            writer.add(EntryType.MANIFEST, "manifest", [manifest.model_dump_json().encode()])
            for name, table in schemas.items():
                dump = tables.TableDump(name, table)
                # Closed here, since a COPY that is left open would block the rollback.
                with contextlib.closing(dump.content()) as content:
                    writer.add(EntryType.TABLE, name, content)
                result.rows += dump.rows
            file_keys, releases = stored_files.list_keys(), local_builds.get_needed_releases()
        report_progress(f"Copied {pluralize(result.rows, 'row')}. Copying the files.")
        for key, copy in stored_files.fetch(stack.enter_context(contextlib.closing(file_keys))):
            if copy is None:
                result.missing_files += 1
                continue
            with copy:
                writer.add(EntryType.FILE, validate_entry_name(key), read_chunks(copy))
            result.files += 1
        sql.run(sql.PING)  # fails if the connection was lost, and with it the lock that stops retention
    result.functions = python_functions.add_to_archive(writer)
    result.releases = browser_builds.add_to_archive(writer, releases if with_browsers else [])
    result.releases_left_out = [release.name for release in releases if release.name not in result.releases]
    writer.finish()
    result.bytes = writer.bytes
    return result


def _start_archive(out: IO[bytes], locations: list[str], passphrase: str | None) -> tuple[ArchiveWriter, BackupResult]:
    encryption_keys.require_can_decrypt(installation := Installation.objects.get())
    system_keys = history.get_current_keys()
    newest = encryption_keys.fingerprint([*system_keys.encryption, system_keys.secret][0])
    header = BackupHeader(
        loadline=importlib.metadata.version("loadline-control-plane"),
        created_at=clock.now(),
        secret_key=installation.secret_key,
        encryption_keys=list(dict.fromkeys([newest, *installation.keys_in_use])),
        keys_were_in=locations,
        encrypted_keys=None if passphrase is None else system_keys.encrypt(passphrase),
    )
    key_source = history.KeySource.PASSPHRASE if header.encrypted_keys else history.get_current_key_source()
    fingerprints = history.get_fingerprints(system_keys)
    result = BackupResult(header, key_source, fingerprints, history.are_confirmed(fingerprints))
    return ArchiveWriter(out, header, system_keys), result


@transaction.atomic
def log(actor: User, result: BackupResult) -> None:
    """Log the backup's event. Call it once the file has its final name."""
    event_log.record(
        history.BACKED_UP if result.is_success else history.UNCONFIRMED,
        "loadline",
        actor=actor,
        as_of=result.header.created_at,
        rows=result.rows,
        files=result.files,
        missing_files=result.missing_files,
        bytes=result.bytes,
        key_source=result.key_source,
        key_fingerprints=result.key_fingerprints,
    )

import dataclasses
import shlex
from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.core.management.base import CommandParser

from apps.configuration.backups import restore_backup
from apps.configuration.backups.archive import ArchiveReader, EntryType, SystemKeys
from apps.configuration.backups.restore_backup import OpenedBackup, RestoreResult
from apps.core.errors import Conflict, Invalid
from apps.core.rendering.formats import pluralize
from controlplane.config.data_folder import DataFolder
from controlplane.launcher import schema
from controlplane.launcher.embedded_postgres import ensure_database
from controlplane.management import passphrase_input
from controlplane.management.base import BackupCommand, CommandResult, open_input
from controlplane.management.restore_keys import KeyFinder, Passphrase


class Command(BackupCommand):
    help = (
        "Fill an empty system from a backup. All of it is restored, or none. "
        "A backup's passphrase comes from LOADLINE_BACKUP_PASSPHRASE, or from a prompt."
    )
    failure_prefix = "Nothing was restored"

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("file", metavar="FILE", help="or - for standard input")
        add("--keys", metavar="FOLDER", help="the old data folder, or a copy of its secret-key and encryption-keys")
        take_over_help = "the old system is gone for good: go on with its queue, recurring jobs and notifications"
        add("--take-over", action="store_true", help=take_over_help)
        add("--dry-run", action="store_true", help="check the file and the keys, and write nothing")
        print_keys_help = "print the keys that the file holds under its passphrase, as variables, and restore nothing"
        add("--print-keys", action="store_true", help=print_keys_help)
        super().add_arguments(parser)

    def run(self, **options: Any) -> CommandResult:
        passphrase = Passphrase(passphrase_input.pop_from_environment(), is_piped=options["file"] == "-")
        if options["print_keys"]:
            return self._print_keys(passphrase, options)
        folder, dry_run = DataFolder.current(), options["dry_run"]
        folder.check()
        finder = KeyFinder(folder, passphrase, options["keys"])
        with open_input(options["file"]) as source:
            start = source.tell() if source.seekable() else None
            backup = OpenedBackup(source, finder.find)
            keys, new_keys = backup.keys, finder.new_keys
            backup.require_admin(options["actor"])
            created_at = backup.header.created_at
            summary = {"restored": not dry_run, "as_of": created_at.isoformat(), "version": backup.header.loadline}
            description = f"the backup of {created_at:%Y-%m-%d %H:%M:%S} UTC"
            if dry_run:
                files = backup.verify()[EntryType.FILE]
                opened_by = "the passphrase opens" if finder.used_passphrase else "these keys open"
                lines = [f"Dry run: {description} is whole, and {opened_by} it."]
                if backup.header.encrypted_keys and not finder.used_passphrase:
                    lines.append(f"To check its passphrase too, set {passphrase_input.VARIABLE} and leave out --keys.")
                return CommandResult(summary | {"files": files}, lines)
            _require_no_other_keys(folder, new_keys)
            if start is not None:
                self.report_progress("Checking the backup.")
                backup.verify()
                source.seek(start)
                backup = OpenedBackup(source, keys)
            folder.create(with_key=False)
            # The settings were read before the folder had a key, and a migration may decrypt data.
            settings.SECRET_KEY = keys.secret
            with ensure_database(folder), schema.migration_lock():
                restored = restore_backup.restore(
                    backup,
                    options["actor"],
                    takes_over=options["take_over"],
                    report_progress=self.report_progress,
                    save_keys=lambda: folder.save_missing_keys(new_keys.secret, new_keys.encryption),
                )
        counts = dataclasses.asdict(restored)
        counts |= counts.pop("cleanup") | {"took_over": options["take_over"]}
        lines = list(_format_result(description, restored, options["take_over"]))
        if finder.used_passphrase and not folder.embedded and (new_keys.secret or new_keys.encryption):
            lines.append(
                f"The keys are now in {folder.path}, and every other machine or container needs them too. "
                "Run this command again with --print-keys, and put its output in their environment."
            )
        return CommandResult(summary | counts, lines)

    def _print_keys(self, passphrase: Passphrase, options: dict[str, Any]) -> CommandResult:
        if options["json"] or options["keys"] or options["take_over"] or options["dry_run"]:
            raise Invalid("--print-keys cannot be combined with --json, --keys, --take-over or --dry-run.")
        with open_input(options["file"]) as source:
            keys = ArchiveReader(source, passphrase.decrypt_keys).keys
        self.stdout.write(f"LOADLINE_SECRET_KEY={shlex.quote(keys.secret)}")
        if keys.encryption:
            self.stdout.write(f"LOADLINE_ENCRYPTION_KEYS={shlex.quote(','.join(keys.encryption))}")
        return CommandResult({}, [])


def _require_no_other_keys(folder: DataFolder, new_keys: SystemKeys) -> None:
    for stored, new in zip(folder.stored_keys(), (new_keys.secret, new_keys.encryption), strict=True):
        if stored and new and stored != new:
            raise Conflict(
                f"Restore goes only into an empty system, and the data folder {folder.path} has keys of its own. "
                "Name a new one in LOADLINE_DATA, and restore before any other command."
            )


def _format_result(description: str, restored: RestoreResult, took_over: bool) -> Iterator[str]:
    cleanup = restored.cleanup
    yield f"Restored {description}: {pluralize(restored.rows, 'row')} and {pluralize(restored.files, 'file')}."
    if restored.functions_in and restored.functions_in != settings.FUNCTIONS:
        yield f"This machine keeps its own functions. The backup's are in {restored.functions_in}."
    if restored.lacking_releases:
        names = ", ".join(restored.lacking_releases)
        yield f"This machine has no browser for these releases: {names}. Each host needs the same build as before."
    if cleanup.outcome_unknown_jobs:
        jobs = pluralize(cleanup.outcome_unknown_jobs, "job")
        yield f"{jobs} may have acted on a site, and failed as outcome_unknown."
    if cleanup.skipped_recurring_jobs:
        names = ", ".join(cleanup.skipped_recurring_jobs)
        yield f"These recurring jobs may have acted on a site since the backup, and wait for their next time: {names}."
    if took_over:
        yield f"It goes on with {pluralize(cleanup.queued_jobs, 'queued job')}. Never start the old system again."
    elif stopped := list(_format_stopped_work(restored)):
        yield "The old system may still be running, so this copy does not go on with its work:"
        yield from (f"  {line}" for line in stopped)
        yield "If the old system is gone for good, restore into an empty system again, with --take-over."
    yield "Start it with `loadline up`, or with `web` and `worker`. Passwords and tokens are as they were."


def _format_stopped_work(restored: RestoreResult) -> Iterator[str]:
    cleanup = restored.cleanup
    if cleanup.ended_jobs:
        yield f"failed {pluralize(cleanup.ended_jobs, 'unfinished job')} as `restored`, which `loadline retry` can run"
    if cleanup.disabled_recurring_jobs:
        yield f"disabled the recurring jobs {', '.join(cleanup.disabled_recurring_jobs)}"
    if cleanup.disabled_subscriptions:
        yield f"disabled the subscriptions {', '.join(cleanup.disabled_subscriptions)}"
    if cleanup.given_up_deliveries:
        yield f"gave up {pluralize(cleanup.given_up_deliveries, 'notification')}"

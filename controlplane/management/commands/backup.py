import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from django import db
from django.core.management.base import CommandParser

from apps.configuration.backups import archive, create_backup, history, passphrases
from apps.configuration.backups.history import KeySource
from apps.core.errors import Invalid, NotFound, Refusal
from apps.core.management.base import get_acting_user
from apps.core.rendering.formats import pluralize
from controlplane.config.data_folder import DataFolder
from controlplane.launcher import schema
from controlplane.launcher.embedded_postgres import ensure_database
from controlplane.management import passphrase_input
from controlplane.management.base import BackupCommand, CommandResult, open_output

EXIT_KEYS_UNCONFIRMED = 3


class Command(BackupCommand):
    help = (
        "Write all stored data to one encrypted file, while the system runs. With a passphrase, from a prompt or "
        "LOADLINE_BACKUP_PASSPHRASE, the file also holds the system's keys, and a restore needs nothing else."
    )
    failure_prefix = "No backup was made"

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("file", metavar="FILE", help="or - for standard output")
        add("--overwrite", action="store_true", help="replace FILE, once the new backup is whole")
        add("--without-browsers", action="store_true", help="leave out the releases' browsers, about 300 MB each")
        add("--without-passphrase", action="store_true", help="leave the keys out of the file; you keep a copy of them")
        super().add_arguments(parser)

    def run(self, **options: Any) -> CommandResult:
        from_environment = passphrase_input.pop_from_environment()
        name, folder = options["file"], DataFolder.current()
        if name == "-" and options["json"]:
            raise Invalid("The backup and --json cannot both go to standard output. Name a file.")
        folder.check()
        # Otherwise a scheduled backup that lacks its settings would back up a new, empty system every night.
        if folder.embedded and not (folder.path / "postgres").exists():
            raise NotFound(f"There is no system in {folder.path}. Set LOADLINE_DATA, or LOADLINE_DATABASE_URL.")
        passphrase = None if options["without_passphrase"] else _get_passphrase(from_environment)
        folder.create(with_key=False)
        with ensure_database(folder):
            schema.require_current()
            actor = get_acting_user(options["actor"])
            if options["overwrite"] and passphrase is None and _would_lose_a_restorable_backup(name):
                name += ".unconfirmed"
            with open_output(name, overwrite=options["overwrite"]) as out:
                backup = create_backup.write(
                    actor,
                    out,
                    folder.key_locations(),
                    with_browsers=not options["without_browsers"],
                    report_progress=self.report_progress,
                    passphrase=passphrase,
                )
            lines = list(_format_result(name, backup))
            try:
                create_backup.log(actor, backup)
            except db.Error:
                lines.insert(1, "The file is complete, but a database error kept it from being logged.")
        document = {key: value for key, value in dataclasses.asdict(backup).items() if key != "header"} | {
            "file": name,
            "format": archive.FORMAT,
            "as_of": backup.header.created_at.isoformat(),
            "success": backup.is_success,
            "keep_also": [] if backup.key_source == KeySource.PASSPHRASE else backup.header.keys_were_in,
        }
        if backup.is_success:
            return CommandResult(document, lines)
        message = (
            "The backup was written, but does not count as a success: its keys are only in the data folder. "
            f"Set {passphrase_input.VARIABLE} and back up again, or copy the keys off this machine and run "
            f"`{history.confirmation_command(backup.key_fingerprints)}`."
        )
        if name != options["file"]:
            message += f" It is in {name}, and has not replaced {options['file']}, which can be restored elsewhere."
        document["error"] = {"code": "keys_unconfirmed", "message": message}
        return CommandResult(document, lines, message, EXIT_KEYS_UNCONFIRMED)


def _get_passphrase(from_environment: str | None) -> str | None:
    if from_environment is not None:
        passphrases.validate(passphrase_input.require_not_blank(from_environment))
        return from_environment
    return passphrase_input.prompt_for_new() if passphrase_input.is_interactive(sys.stdin) else None


def _would_lose_a_restorable_backup(name: str) -> bool:
    """Return whether the file's keys are safe, while those of a new backup without a passphrase would not be."""
    is_confirmed = history.are_confirmed(history.get_fingerprints(history.get_current_keys()))
    if history.is_success(history.get_current_key_source(), is_confirmed) or name == "-" or not Path(name).is_file():
        return False
    try:
        with Path(name).open("rb") as file:
            header, _ = archive.read_header(file)
    except (Refusal, OSError):
        return False
    return history.has_safe_keys(header)


def _format_result(name: str, backup: create_backup.BackupResult) -> Iterator[str]:
    contents = f"{pluralize(backup.rows, 'row')} and {pluralize(backup.files, 'file')}"
    yield f"Wrote {'the backup' if name == '-' else name}: {contents}, {backup.bytes / 10**6:,.1f} MB."
    if backup.missing_files:
        yield f"The storage had already lost {pluralize(backup.missing_files, 'file')}, which the backup lacks too."
    if backup.releases_left_out:
        names = ", ".join(backup.releases_left_out)
        yield f"It holds no browser for these releases, so keep the image or package of each: {names}."
    yield ""
    if backup.key_source == KeySource.PASSPHRASE:
        yield "The file and its passphrase are all that a restore needs. Keep both off this machine, and apart."
        return
    yield "The backup is encrypted, and CANNOT BE RESTORED WITHOUT THESE KEYS, which are not in it:"
    yield from (f"  {location}" for location in backup.header.keys_were_in)
    if backup.keys_confirmed:
        yield "An admin has confirmed that a copy of them is kept off this machine."
    else:
        yield "Keep a copy of them off this machine and apart from the backup, such as in a password manager."
    if backup.is_success and not backup.keys_confirmed:  # otherwise the error gives this command
        yield f"Then confirm it: {history.confirmation_command(backup.key_fingerprints)}"

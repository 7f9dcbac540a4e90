"""The base class and the file handling of `backup` and `restore`. Both open the database without creating a system."""

import contextlib
import io
import json
import os
import select
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import psycopg
from django import db
from django.core.management.base import CommandParser

from apps.core.errors import Conflict, Invalid, Refusal, Unavailable
from apps.core.management.base import ActingCommand
from apps.core.rendering.formats import escape_unprintable, format_duration
from apps.core.system import files

STALLED_S = 600


class CommandResult(NamedTuple):
    """A command's result, as a JSON document and as lines of text."""

    document: dict[str, Any]
    lines: Iterable[str]
    error: str = ""
    """Why the command fails although it did its work. It is written to standard error, after the result."""
    exit_status: int = 0


class BackupCommand(ActingCommand):
    failure_prefix: str

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", help="print the outcome as JSON")

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            with self._convert_errors():
                document, lines, error_message, exit_status = self.run(**options)
        except Refusal as refusal:
            if options["json"]:
                error = {"code": refusal.code, "message": str(refusal)}
                self.stdout.write(json.dumps({"file": None, "error": error}))
            raise
        if options["json"]:
            self.stdout.write(json.dumps({"file": options["file"], **document}, default=str))
        stream = self.stderr if options["json"] or options["file"] == "-" else self.stdout
        for line in lines:
            stream.write(escape_unprintable(line), str)
        if exit_status:
            self.stderr.write(f"loadline: {error_message}", str)
            sys.exit(exit_status)

    def run(self, **options: Any) -> CommandResult:
        raise NotImplementedError

    def report_progress(self, text: str) -> None:
        if sys.stderr.isatty():
            self.stderr.write(text, str)

    @contextlib.contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            raise Unavailable(f"{self.failure_prefix}: {error.strerror or error}{where}.") from None
        except (psycopg.Error, db.Error) as error:
            # Only the first line: the rest may quote a row.
            cause = (str(error).splitlines() or [type(error).__name__])[0]
            raise Unavailable(f"{self.failure_prefix}, because of the database: {cause}") from None


@contextlib.contextmanager
def open_input(name: str) -> Iterator[IO[bytes]]:
    if name == "-":
        if sys.stdin.isatty():
            raise Invalid("Standard input is a terminal. Pipe the backup in, or name its file.")
        yield sys.stdin.buffer
    else:
        with Path(name).open("rb") as file:
            yield file


class _PipeWithTimeout(io.FileIO):
    """A pipe whose writes time out. A stalled backup's snapshot would block vacuum, retention and the next backup."""

    def write(self, data: Any) -> int:
        left = memoryview(data)
        while left:
            if not select.select([], [self], [], STALLED_S)[1]:
                raise TimeoutError(f"nothing has read standard output for {format_duration(STALLED_S)}")
            left = left[super().write(left[: select.PIPE_BUF]) :]  # any more could block
        return len(data)


@contextlib.contextmanager
def open_output(name: str, *, overwrite: bool) -> Iterator[IO[bytes]]:
    """Open a private file that gets its name only once it is complete and synced, or standard output for `-`."""
    if name == "-":
        if sys.stdout.isatty():
            raise Invalid("Standard output is a terminal. Pipe the backup somewhere, or name a file.")
        # Not sys.stdout's own buffer, which Python would try to flush again at exit, into a pipe that has broken.
        with _PipeWithTimeout(sys.stdout.fileno(), "wb", closefd=False) as pipe:
            yield pipe
        return
    path = Path(os.path.realpath(name))
    if name.endswith("/") or (path.exists() and not path.is_file()):
        raise Invalid(f"{name!r} is not a plain file. Name the file to write, or - for standard output.")
    if not path.parent.is_dir():
        raise Invalid(f"There is no folder {path.parent}.")
    exists = Conflict(f"{name} exists already. Choose another name, or add --overwrite.")
    if path.exists() and not overwrite:
        raise exists
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name[:50]}.", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as out:
            yield out
            out.flush()
            os.fsync(out)
        if path.exists() and not overwrite:  # it was created during the backup
            raise exists
        Path(temporary).replace(path)
        files.sync_to_disk(path.parent)
    finally:
        Path(temporary).unlink(missing_ok=True)

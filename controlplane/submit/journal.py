"""What an output folder remembers, so that the same command can go on where it stopped.

A job is known by what it asks for, and never by its line. Its idempotency key is made from that and the journal's
random first line, so the server knows a job that was accepted, even if this process died before hearing of it.
"""

import fcntl
import hashlib
import json
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from apps.core.errors import Conflict
from controlplane import files
from controlplane.client.atomic_write import TEMPORARY_FILE_PATTERN

FILE_NAME = "loadline-journal.jsonl"


def fingerprint_jobs(jobs: Iterable[dict[str, Any]]) -> Iterator[str]:
    """A job that is listed twice runs twice, so each has a mark of its own."""
    seen: Counter[str] = Counter()
    for job in jobs:
        text = json.dumps(job, sort_keys=True)
        seen[text] += 1
        yield hashlib.sha256(f"{seen[text]} {text}".encode()).hexdigest()[:32]


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._file = self._path.open("a+b")
        self._offsets: dict[str, int] = {}
        """Not the records themselves, whose results may be megabytes each."""
        try:
            self._lock()
            self._run = self._load() or self._begin()
        except BaseException:
            self.close()
            raise
        for draft in folder.glob(TEMPORARY_FILE_PATTERN):
            draft.unlink()

    def close(self) -> None:
        self._file.close()

    def key(self, mark: str) -> str:
        return f"{self._run}-{mark}"

    def get(self, mark: str) -> dict[str, Any] | None:
        if mark not in self._offsets:
            return None
        self._file.seek(self._offsets[mark])
        return dict(json.loads(self._file.readline())["record"])

    def put(self, mark: str, record: dict[str, Any]) -> None:
        """Needs no sync: a record that is lost is fetched from the server again."""
        self._offsets[mark] = self._append({"mark": mark, "record": record})

    def _append(self, line: dict[str, Any]) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        return offset

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"Another `loadline submit` is writing to {self._path.parent}.") from None

    def _load(self) -> str | None:
        run, offset = None, self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):  # cut short by a crash
                self._file.truncate(offset)
                break
            try:
                if number == 1:
                    run = str(json.loads(line)["run"])
                else:
                    self._offsets[json.loads(line)["mark"]] = offset
            except (ValueError, LookupError, TypeError):
                remedy = "Delete the file to run every job again" if number == 1 else "Delete that line"
                raise Conflict(f"Line {number} of {self._path} is damaged. {remedy}.") from None
            offset += len(line)
        return run

    def _begin(self) -> str:
        run = uuid.uuid4().hex
        self._append({"run": run})
        # Without this line the keys are lost, so it is on the disk before any job is sent.
        os.fsync(self._file)
        files.sync_folder(self._path.parent)
        return run

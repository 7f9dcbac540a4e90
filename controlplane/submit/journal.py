"""The journal in an output folder, which lets the same command resume where it stopped.

A job is identified by a fingerprint of its fields, not by its line. Its idempotency key is that fingerprint plus the
journal's random first line, so the server recognises an accepted job even if this process died before the response.
"""

import fcntl
import functools
import hashlib
import json
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from apps.core.errors import Conflict, Invalid
from apps.core.system import files
from controlplane.client.atomic_write import TEMPORARY_FILE_PATTERN

FILE_NAME = "loadline-journal.jsonl"


def fingerprint_jobs(jobs: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Yield a fingerprint for each job. A job that is listed twice runs twice, so its two fingerprints differ."""
    seen: Counter[str] = Counter()
    digest_file = functools.cache(_digest_file)
    for job in jobs:
        text = json.dumps(job, sort_keys=True, default=digest_file)
        seen[text] += 1
        yield hashlib.sha256(f"{seen[text]} {text}".encode()).hexdigest()[:32]


def _digest_file(path: Path) -> str:
    """Identify a file from `--assets` by its content, so that a job whose file has changed is a new job."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.", "--assets") from None


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._file = self._path.open("a+b")
        self._offsets: dict[str, int] = {}
        """Where each record is in the file. Results may be megabytes each, so records are not kept in memory."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._run = self._load() or self._begin()
        except BlockingIOError:
            self.close()
            raise Conflict(f"Another `loadline submit` is writing to {folder}.") from None
        except BaseException:
            self.close()
            raise
        for temporary in folder.glob(TEMPORARY_FILE_PATTERN):
            temporary.unlink()

    def close(self) -> None:
        self._file.close()

    def key(self, fingerprint: str) -> str:
        return f"{self._run}-{fingerprint}"

    def get(self, fingerprint: str) -> dict[str, Any] | None:
        if fingerprint not in self._offsets:
            return None
        self._file.seek(self._offsets[fingerprint])
        return dict(json.loads(self._file.readline())["record"])

    def put(self, fingerprint: str, record: dict[str, Any]) -> None:
        """Append a record. It needs no fsync, since a lost record is fetched from the server again."""
        self._offsets[fingerprint] = self._append({"mark": fingerprint, "record": record})

    def _append(self, line: dict[str, Any]) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        return offset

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
        # The idempotency keys depend on this line, so it must be on the disk before any job is sent.
        os.fsync(self._file)
        files.sync_to_disk(self._path.parent)
        return run

"""A list of jobs, run into a folder."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from controlplane.client import Artifact, Client, Job, LoadlineError, Refused
from controlplane.client.atomic_write import write_atomically
from controlplane.client.concurrency import run_concurrently
from controlplane.submit import results
from controlplane.submit.journal import Journal, fingerprint_jobs
from controlplane.submit.list_parsing import ListedJob

RESULTS_FILE = "loadline-results.jsonl"
Row = dict[str, Any]


class ListItem(NamedTuple):
    line: int
    job: dict[str, Any]
    mark: str
    earlier_id: str | None = None
    """The job that an earlier run had for it."""
    has_failed: bool = False

    @property
    def stem(self) -> str:
        """The mark keeps a line that was edited from taking the file of what it said before."""
        url = str(self.job.get("url", ""))
        # Without a password or a query, which may be a secret too.
        place = re.sub(r"^([a-zA-Z]+://)?([^/]*@)?", "", re.split("[?#]", url)[0])
        words = "-".join(re.findall("[a-z0-9]+", place.lower()))[:60].strip("-")
        return f"{self.line:04}-{words or 'job'}-{self.mark[:6]}"

    def get_file_name(self, artifact: Artifact) -> str:
        name = results.safe_file_name(artifact.name)
        return self.stem + (Path(name).suffix if artifact.purpose == "output" else f"-{name}")


@dataclass
class ListRun:
    entries: list[ListedJob]
    folder: Path
    journal: Journal
    retry_failed: bool
    confirmed: bool

    def __post_init__(self) -> None:
        marked = zip(self.entries, fingerprint_jobs(it.job for it in self.entries), strict=True)
        self._tasks = [ListItem(*entry, mark) for entry, mark in marked]
        self._transient_failures: dict[str, Row] = {}
        """Refusals and files that did not arrive. The journal leaves them out, so the next run tries again."""

    def get_remaining(self) -> list[ListItem]:
        return [task for task in map(self._get_if_remaining, self._tasks) if task]

    def run(self, client: Client, tasks: list[ListItem], in_flight: int) -> Iterator[Row]:
        landed = run_concurrently(
            tasks,
            send=lambda task: self._send(client, task),
            collect=lambda task, job: self._collect(client, task, job),
            get_identity=lambda task: task.job.get("identity"),
            in_flight=in_flight,
        )
        for task, job, error in landed:
            if job and (not error or error.code == "not_found"):
                self._record_result(task, job, error)
            else:
                self._transient_failures[task.mark] = results.serialize_result(job, [], error)
            yield self._row(task)

    def rows(self) -> Iterator[Row]:
        """In the list's order. One with neither `state` nor `error` has not been heard of yet."""
        return map(self._row, self._tasks)

    def write_results(self) -> None:
        write_atomically(self.folder / RESULTS_FILE, (json.dumps(row).encode() + b"\n" for row in self.rows()))

    def _row(self, task: ListItem) -> Row:
        told = (
            self._transient_failures.get(task.mark) or self.journal.get(task.mark) or results.serialize_result(None, [])
        )
        row = {"line": task.line, "url": task.job.get("url")} | told
        row.pop("stem", None)
        return row | {"files": [str(self.folder / name) for name in told["files"]]}

    def _get_if_remaining(self, task: ListItem) -> ListItem | None:
        if (record := self.journal.get(task.mark)) is None:
            return task
        if record["stem"] != task.stem:
            record = self._rename_files(task, record)
        if record["error"]:
            return task._replace(earlier_id=record["id"], has_failed=True) if self.retry_failed else None
        is_whole = all((self.folder / name).is_file() for name in record["files"])
        return None if is_whole else task._replace(earlier_id=record["id"])

    def _rename_files(self, task: ListItem, record: Row) -> Row:
        """Its line has moved, and its files follow."""
        names = [task.stem + name.removeprefix(record["stem"]) for name in record["files"]]
        for old, new in zip(record["files"], names, strict=True):
            if (self.folder / old).is_file():
                (self.folder / old).replace(self.folder / new)
        record = record | {"stem": task.stem, "files": names}
        self.journal.put(task.mark, record)
        return record

    def _send(self, client: Client, task: ListItem) -> Job:
        if task.earlier_id is None:
            return client.submit(task.job, key=self.journal.key(task.mark))
        if not task.has_failed:
            return client.get(task.earlier_id)
        try:
            return client.retry(task.earlier_id, confirm=self.confirmed)
        except Refused as refused:
            # The server does not repeat a job that was cancelled, or whose input or files it no longer has.
            if refused.code not in ("confirmation_required", "conflict", "not_found"):
                raise
            if self.confirmed:
                return client.submit(task.job, key=self.journal.key(task.earlier_id))
            message = f"The job {task.earlier_id} may already have acted on the site. Add --yes to run it again."
            raise LoadlineError("confirmation_required", message) from None

    def _collect(self, client: Client, task: ListItem, job: Job) -> Job:
        job = client.wait(job)
        results.download_artifacts(client, job, lambda artifact: self.folder / task.get_file_name(artifact))
        return job

    def _record_result(self, task: ListItem, job: Job, error: LoadlineError | None) -> None:
        if not job.error and job.document["artifacts_removed"]:
            error = LoadlineError("artifacts_removed", "The class's retention has removed the job's files and result.")
        names = [name for name in map(task.get_file_name, job.artifacts) if (self.folder / name).is_file()]
        if task.has_failed and (earlier := self.journal.get(task.mark)):
            # The picture of the failure would otherwise lie beside the output of the retry.
            for stale in set(earlier["files"]) - set(names):
                (self.folder / stale).unlink(missing_ok=True)
        self.journal.put(task.mark, results.serialize_result(job, names, error) | {"stem": task.stem})

"""Run a list of jobs, and save their files and results in an output folder."""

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
    fingerprint: str
    earlier_id: str | None = None
    """The id of the job that an earlier run submitted for this item."""
    has_failed: bool = False

    @property
    def stem(self) -> str:
        """The start of the item's file names. The fingerprint keeps an edited line from reusing its earlier files."""
        url = str(self.job.get("url", ""))
        # Leave out the password and the query, which may hold secrets.
        location = re.sub(r"^([a-zA-Z]+://)?([^/]*@)?", "", re.split("[?#]", url)[0])
        words = "-".join(re.findall("[a-z0-9]+", location.lower()))[:60].strip("-")
        return f"{self.line:04}-{words or 'job'}-{self.fingerprint[:6]}"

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
        pairs = zip(self.entries, fingerprint_jobs(entry.job for entry in self.entries), strict=True)
        self._items = [ListItem(*entry, fingerprint) for entry, fingerprint in pairs]
        self._transient_failures: dict[str, Row] = {}
        """Rejections and failed downloads. They are not journaled, so the next run tries them again."""

    def get_remaining(self) -> list[ListItem]:
        return [item for item in map(self._get_if_remaining, self._items) if item]

    def run(self, client: Client, items: list[ListItem], in_flight: int) -> Iterator[Row]:
        finished = run_concurrently(
            items,
            send=lambda item: self._send(client, item),
            collect=lambda item, job: self._collect(client, item, job),
            get_identity=lambda item: item.job.get("identity"),
            in_flight=in_flight,
        )
        for item, job, error in finished:
            if job and (not error or error.code == "not_found"):
                self._record_result(item, job, error)
            else:
                self._transient_failures[item.fingerprint] = results.serialize_result(job, [], error)
            yield self._row(item)

    def rows(self) -> Iterator[Row]:
        """Return the results in the list's order. A row with neither `state` nor `error` has no result yet."""
        return map(self._row, self._items)

    def write_results(self) -> None:
        write_atomically(self.folder / RESULTS_FILE, (json.dumps(row).encode() + b"\n" for row in self.rows()))

    def _row(self, item: ListItem) -> Row:
        recorded = self._transient_failures.get(item.fingerprint) or self.journal.get(item.fingerprint)
        result = results.serialize_result(None, []) | (recorded or {})
        row = {"line": item.line, "url": item.job.get("url")} | result
        row.pop("stem", None)
        return row | {"files": [str(self.folder / name) for name in result["files"]]}

    def _get_if_remaining(self, item: ListItem) -> ListItem | None:
        if (record := self.journal.get(item.fingerprint)) is None:
            return item
        if record["stem"] != item.stem:
            record = self._rename_files(item, record)
        if record["error"]:
            return item._replace(earlier_id=record["id"], has_failed=True) if self.retry_failed else None
        has_all_files = all((self.folder / name).is_file() for name in record["files"])
        return None if has_all_files else item._replace(earlier_id=record["id"])

    def _rename_files(self, item: ListItem, record: Row) -> Row:
        """Rename the files of an item whose line number has changed."""
        names = [item.stem + name.removeprefix(record["stem"]) for name in record["files"]]
        for old, new in zip(record["files"], names, strict=True):
            if (self.folder / old).is_file():
                (self.folder / old).replace(self.folder / new)
        record = record | {"stem": item.stem, "files": names}
        self.journal.put(item.fingerprint, record)
        return record

    def _send(self, client: Client, item: ListItem) -> Job:
        if item.earlier_id is None:
            return client.submit(item.job, key=self.journal.key(item.fingerprint))
        if not item.has_failed:
            return client.get(item.earlier_id)
        try:
            return client.retry(item.earlier_id, confirm=self.confirmed)
        except Refused as refused:
            # The server does not repeat a job that was cancelled, or whose input or files it no longer has.
            if refused.code not in ("confirmation_required", "conflict", "not_found"):
                raise
            if self.confirmed:
                return client.submit(item.job, key=self.journal.key(item.earlier_id))
            message = f"The job {item.earlier_id} may already have acted on the site. Add --yes to run it again."
            raise LoadlineError("confirmation_required", message) from None

    def _collect(self, client: Client, item: ListItem, job: Job) -> Job:
        job = client.wait(job)
        results.download_artifacts(client, job, lambda artifact: self.folder / item.get_file_name(artifact))
        return job

    def _record_result(self, item: ListItem, job: Job, error: LoadlineError | None) -> None:
        if not job.error and job.document["artifacts_removed"]:
            error = LoadlineError("artifacts_removed", "The class's retention has removed the job's files and result.")
        names = [name for name in map(item.get_file_name, job.artifacts) if (self.folder / name).is_file()]
        if item.has_failed and (earlier := self.journal.get(item.fingerprint)):
            # Delete the failure's screenshot, which would otherwise stay beside the output of the retry.
            for stale in set(earlier["files"]) - set(names):
                (self.folder / stale).unlink(missing_ok=True)
        self.journal.put(item.fingerprint, results.serialize_result(job, names, error) | {"stem": item.stem})

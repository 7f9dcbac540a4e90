"""Submitting jobs, waiting for them and fetching their files."""

import math
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx

from controlplane.client.atomic_write import write_atomically
from controlplane.client.concurrency import run_concurrently
from controlplane.client.connection import Connection, OnRetry, Token
from controlplane.client.errors import JobFailed, LoadlineError, NotEnded
from controlplane.client.jobs import Artifact, Job
from controlplane.client.request_body import Request, build_body, to_fields

T = TypeVar("T")

DEFAULT_IN_FLIGHT = 16
_POLL_S = 25
"""Under the 30 s after which some proxies cut a silent request."""
_MIN_POLL_S = 0.5


@dataclass(frozen=True)
class Outcome:
    """What became of one of `map`'s jobs."""

    index: int
    request: Request = field(repr=False)
    job: Job | None
    """None if it was not accepted."""
    error: LoadlineError | None
    """None if it succeeded."""


class Client:
    """One server's API. Threads may share it.

    `url` and `token` default to LOADLINE_URL and LOADLINE_TOKEN. A request that meets a busy or absent server is sent
    again for up to `patience_s`, and `on_retry` hears of each wait, with its cause and its seconds.
    """

    def __init__(
        self,
        url: str | None = None,
        token: Token | None = None,
        *,
        patience_s: float = 120,
        headers: Mapping[str, str] | None = None,
        on_retry: OnRetry | None = None,
    ) -> None:
        self._connection = Connection(
            os.environ.get("LOADLINE_URL", "") if url is None else url,
            os.environ.get("LOADLINE_TOKEN", "") if token is None else token,
            patience_s,
            headers or {},
            on_retry,
        )

    def __repr__(self) -> str:
        return f"Client({self._connection.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(self, job: Request, *, key: str | None = None) -> Job:
        """Queues the job. With a `key` that was used before, gives the job that was queued then."""
        # Escaped, so that any text makes a header.
        headers = {"Idempotency-Key": quote(key) if key else str(uuid.uuid4())}
        return self._request_json("POST", "jobs", Job.of, headers, **build_body(job))

    def wait(self, job: Job | str, timeout_s: float = math.inf) -> Job:
        """The job once it has ended, however it ended."""
        deadline = time.monotonic() + timeout_s
        while not (isinstance(job, Job) and job.has_ended):
            asked_at = time.monotonic()
            wait_s = max(0, min(_POLL_S, deadline - asked_at))
            job = self._request_json("GET", _job_path(job), Job.of, {"Prefer": f"wait={wait_s:.3f}"})
            if job.has_ended:
                break
            if time.monotonic() >= deadline:
                late = NotEnded("not_ended", f"The job {job.id} is still {job.state} after {timeout_s:g} s.")
                late.job = job
                raise late
            # A web that is stopping answers at once, and so does one behind a proxy that drops `Prefer`.
            time.sleep(max(0, min(asked_at + _MIN_POLL_S, deadline) - time.monotonic()))
        return job

    def get(self, job: Job | str) -> Job:
        """The job as it stands."""
        return self._request_json("GET", _job_path(job), Job.of, {})

    def cancel(self, job: Job | str) -> Job:
        """A running job takes a moment to stop, and may still succeed. `wait` tells."""
        return self._request_json("POST", f"{_job_path(job)}/cancel", Job.of, {})

    def retry(self, job: Job | str, *, confirm: bool = False) -> Job:
        """The new job that runs a failed or expired one again. `confirm` it if that may have acted on the site."""
        return self._request_json("POST", f"{_job_path(job)}/retry{'?confirm=true' if confirm else ''}", Job.of, {})

    def run(self, job: Request, *, key: str | None = None) -> Job:
        """Submits and waits. Raises JobFailed unless the job succeeds."""
        ended = self.wait(self.submit(job, key=key))
        if ended.error:
            raise JobFailed.of(ended, ended.error)
        return ended

    def screenshot(self, job: Request, **options: Any) -> bytes:
        return self._capture("screenshot", job, options)

    def pdf(self, job: Request, **options: Any) -> bytes:
        return self._capture("pdf", job, options)

    def content(self, job: Request) -> bytes:
        return self._capture("content", job, {})

    def read(self, source: Job | Artifact) -> bytes:
        """An artifact's bytes, or those of a job's output."""
        return self._connection.send("GET", _artifact_path(source), httpx.Response.read, {})

    def download(self, source: Job | Artifact, path: str | os.PathLike[str]) -> Path:
        """Saves an artifact, or a job's output. What was at `path` stays until all of it has arrived."""
        target = Path(path)
        self._connection.send(
            "GET", _artifact_path(source), lambda answer: write_atomically(target, answer.iter_bytes()), {}
        )
        return target

    def lookup(self, path: str) -> dict[str, Any]:
        """Any other document of the API, such as `classes/reports` or `jobs?state=failed`."""
        return self._request_json("GET", path.lstrip("/"), dict, {})

    def map(
        self, jobs: Iterable[Request], *, in_flight: int = DEFAULT_IN_FLIGHT, key: str | None = None
    ) -> Iterator[Outcome]:
        """Runs the jobs, taking each from `jobs` only when there is room, and gives their outcomes as they end.

        With a `key`, the same jobs in the same order run only once, however often this is called.
        """
        if in_flight < 1:
            raise LoadlineError("invalid", "At least one job must be in flight.", "in_flight")
        if isinstance(jobs, str | Mapping):
            raise LoadlineError("invalid", "`map` takes many jobs. For one, use `run`.", "jobs")
        landed = run_concurrently(
            enumerate(jobs),
            send=lambda it: self.submit(it[1], key=key and f"{key}\t{it[0]}"),
            collect=lambda _, job: self.wait(job),
            get_identity=lambda it: isinstance(it[1], Mapping) and it[1].get("identity"),
            in_flight=in_flight,
        )
        return (
            Outcome(*it, job, JobFailed.of(job, job.error) if job and job.error else error) for it, job, error in landed
        )

    def _capture(self, kind: str, job: Request, options: dict[str, Any]) -> bytes:
        fields = to_fields(job)
        output = fields.get("output") or {}
        output = dict(output) if isinstance(output, Mapping) else {"type": output}
        if output.setdefault("type", kind) != kind:
            raise LoadlineError("invalid", f"output.type: Must be {kind!r} here, or left out.", "output.type")
        return self.read(self.run(fields | {"output": output | options}))

    def _request_json(
        self, method: str, path: str, build: Callable[[Any], T], headers: Mapping[str, str], **body: Any
    ) -> T:
        def read(answer: httpx.Response) -> T:
            answer.read()
            try:
                return build(answer.json())
            except (ValueError, LookupError, TypeError):
                message = f"{self._connection.url} answers, but not as Loadline would."
                raise LoadlineError("unexpected_answer", message) from None

        return self._connection.send(method, path, read, headers, **body)


def _job_path(job: Job | str) -> str:
    return f"jobs/{quote(job.id if isinstance(job, Job) else str(job), safe='')}"


def _artifact_path(source: Job | Artifact) -> str:
    """Never the artifact's own `url`. Behind a proxy it may be plain http or another host, and get the token."""
    if isinstance(source, Job):
        if source.error:
            raise JobFailed.of(source, source.error)
        if source.output is None:
            why = "it asked for none, or retention has removed it" if source.has_ended else "wait for it first"
            raise LoadlineError("no_output", f"The job {source.id} has no output: {why}.")
        source = source.output
    return f"{_job_path(source.job_id)}/artifacts/{quote(source.name, safe='')}"

"""The Client class: submit jobs, wait for them and download their files."""

import math
import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx

from controlplane.client.atomic_write import write_atomically
from controlplane.client.concurrency import run_concurrently
from controlplane.client.connection import Connection, OnRetry, Token
from controlplane.client.errors import IncompleteCaptureWarning, JobFailed, LoadlineError, NotEnded
from controlplane.client.jobs import Artifact, Job
from controlplane.client.request_body import Request, build_body, to_fields

T = TypeVar("T")

DEFAULT_IN_FLIGHT = 16
_POLL_S = 25
"""Below the 30 s after which some proxies close an idle request."""
_MIN_POLL_S = 0.5


@dataclass(frozen=True)
class Outcome:
    """The result of one of the jobs given to `Client.map`."""

    index: int
    request: Request = field(repr=False)
    job: Job | None
    """None if the job was not accepted."""
    error: LoadlineError | None
    """None if the job succeeded."""


class Client:
    """A thread-safe client for one Loadline server.

    `url` and `token` default to LOADLINE_URL and LOADLINE_TOKEN. While the server is busy or unreachable, a request is
    retried for up to `patience_s`. Before each retry, `on_retry` is called with the error and the delay in seconds.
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
        """Queue the job. If `key` was used before, return the job that was queued then."""
        # Percent-encoded, so that any text is a valid header value.
        headers = {"Idempotency-Key": quote(key) if key else str(uuid.uuid4())}
        return self._request_json("POST", "jobs", Job.of, headers, **build_body(job))

    def wait(self, job: Job | str, timeout_s: float = math.inf) -> Job:
        """Wait until the job has ended, in any state, and return it. Raise NotEnded after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while not (isinstance(job, Job) and job.has_ended):
            requested_at = time.monotonic()
            wait_s = max(0, min(_POLL_S, deadline - requested_at))
            job = self._request_json("GET", _job_path(job), Job.of, {"Prefer": f"wait={wait_s:.3f}"})
            if job.has_ended:
                break
            if time.monotonic() >= deadline:
                error = NotEnded("not_ended", f"The job {job.id} is still {job.state} after {timeout_s:g} s.")
                error.job = job
                raise error
            # A server that is stopping responds at once, and so does one behind a proxy that drops `Prefer`.
            time.sleep(max(0, min(requested_at + _MIN_POLL_S, deadline) - time.monotonic()))
        return job

    def get(self, job: Job | str) -> Job:
        """Return the job's current state."""
        return self._request_json("GET", _job_path(job), Job.of, {})

    def cancel(self, job: Job | str) -> Job:
        """Cancel the job. A running job takes a moment to stop and may still succeed, so `wait` for the result."""
        return self._request_json("POST", f"{_job_path(job)}/cancel", Job.of, {})

    def retry(self, job: Job | str, *, confirm: bool = False) -> Job:
        """Run a failed or expired job again, as a new job. Pass `confirm` if it may have acted on the site."""
        return self._request_json("POST", f"{_job_path(job)}/retry{'?confirm=true' if confirm else ''}", Job.of, {})

    def run(self, job: Request, *, key: str | None = None) -> Job:
        """Submit the job and wait for it. Raise JobFailed unless it succeeds."""
        ended = self.wait(self.submit(job, key=key))
        if ended.error:
            raise JobFailed.of(ended, ended.error)
        return ended

    def screenshot(self, job: Request, **options: Any) -> bytes:
        return self._fetch(self._capture("screenshot", job, options), httpx.Response.read)

    def pdf(self, job: Request, **options: Any) -> bytes:
        return self._fetch(self._capture("pdf", job, options), httpx.Response.read)

    def content(self, job: Request, **options: Any) -> bytes:
        return self._fetch(self._capture("content", job, options), httpx.Response.read)

    def read(self, source: Job | Artifact) -> bytes:
        """Return the content of an artifact, or of a job's output."""
        return self._fetch(source, httpx.Response.read)

    def download(self, source: Job | Artifact, path: str | os.PathLike[str]) -> Path:
        """Save an artifact, or a job's output. An existing file is replaced only once the download is complete."""
        target = Path(path)
        self._fetch(source, lambda response: write_atomically(target, response.iter_bytes()))
        return target

    def lookup(self, path: str) -> dict[str, Any]:
        """GET any other path of the API, such as `classes/reports` or `jobs?state=failed`, and return its JSON."""
        return self._request_json("GET", path.lstrip("/"), dict, {})

    def map(
        self, jobs: Iterable[Request], *, in_flight: int = DEFAULT_IN_FLIGHT, key: str | None = None
    ) -> Iterator[Outcome]:
        """Run the jobs, at most `in_flight` at a time, and yield their outcomes as they end. `jobs` is read lazily.

        With a `key`, the same jobs in the same order run only once, however often this is called.
        """
        if in_flight < 1:
            raise LoadlineError("invalid", "At least one job must be in flight.", "in_flight")
        if isinstance(jobs, str | Mapping):
            raise LoadlineError("invalid", "`map` takes many jobs. For one, use `run`.", "jobs")
        results = run_concurrently(
            enumerate(jobs),
            send=lambda item: self.submit(item[1], key=key and f"{key}\t{item[0]}"),
            collect=lambda _, job: self.wait(job),
            get_identity=lambda item: isinstance(item[1], Mapping) and item[1].get("identity"),
            in_flight=in_flight,
        )
        return (
            Outcome(*item, job, JobFailed.of(job, job.error) if job and job.error else error)
            for item, job, error in results
        )

    def _capture(self, kind: str, job: Request, options: dict[str, Any]) -> Job:
        fields = to_fields(job)
        output = fields.get("output") or {}
        output = dict(output) if isinstance(output, Mapping) else {"type": output}
        if output.setdefault("type", kind) != kind:
            raise LoadlineError("invalid", f"output.type: Must be {kind!r} here, or left out.", "output.type")
        return self.run(fields | {"output": output | options})

    def _fetch(self, source: Job | Artifact, read: Callable[[httpx.Response], T]) -> T:
        """Request an artifact, and warn if it may be incomplete. The warning names the public method's caller."""
        artifact = _get_output(source) if isinstance(source, Job) else source
        if artifact.incomplete:
            warnings.warn(IncompleteCaptureWarning.of(artifact), stacklevel=3)
        # Not the artifact's `url`, which behind a proxy could send the token over HTTP or elsewhere.
        path = f"{_job_path(artifact.job_id)}/artifacts/{quote(artifact.name, safe='')}"
        return self._connection.send("GET", path, read, {})

    def _request_json(
        self, method: str, path: str, build: Callable[[Any], T], headers: Mapping[str, str], **body: Any
    ) -> T:
        def read(response: httpx.Response) -> T:
            response.read()
            try:
                return build(response.json())
            except (ValueError, LookupError, TypeError):
                message = f"{self._connection.url} answers, but not as Loadline would."
                raise LoadlineError("unexpected_answer", message) from None

        return self._connection.send(method, path, read, headers, **body)


def _job_path(job: Job | str) -> str:
    return f"jobs/{quote(job.id if isinstance(job, Job) else str(job), safe='')}"


def _get_output(job: Job) -> Artifact:
    if job.error:
        raise JobFailed.of(job, job.error)
    if job.output is None:
        why = "it asked for none, or retention has removed it" if job.has_ended else "wait for it first"
        raise LoadlineError("no_output", f"The job {job.id} has no output: {why}.")
    return job.output

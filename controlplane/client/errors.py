"""The exceptions that the client raises."""

from collections.abc import Mapping, Sequence

from controlplane.client.jobs import Job, JobError


class LoadlineError(Exception):
    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Refused(LoadlineError):
    """The server rejected the request. `errors` lists each invalid `field` with its `message`."""

    status: int
    errors: Sequence[Mapping[str, str]] = ()
    retry_after_s: float | None = None


class Unreachable(LoadlineError):
    """The server did not respond within `patience_s`. A job that was being submitted may have been accepted."""


class JobFailed(LoadlineError):
    """The job ended as failed, cancelled or expired."""

    job: Job

    @classmethod
    def of(cls, job: Job, error: JobError) -> "JobFailed":
        failed = cls(error.code, f"{error.message} (job {job.id})")
        failed.job = job
        return failed


class NotEnded(LoadlineError):
    """The wait timed out, and the job is still queued or running."""

    job: Job

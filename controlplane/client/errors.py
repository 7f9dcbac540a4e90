"""The exceptions that the client raises, and the Python warning that it issues."""

import warnings
from collections.abc import Mapping, Sequence

from controlplane.client.jobs import Artifact, Job, JobError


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


class IncompleteCaptureWarning(UserWarning):
    """A file was read or saved whose job succeeded, but with a warning that part of the page is missing."""

    artifact: Artifact

    @classmethod
    def of(cls, artifact: Artifact) -> "IncompleteCaptureWarning":
        first_messages: dict[str, str] = {}
        for job_warning in artifact.warnings:
            first_messages.setdefault(job_warning.code, job_warning.message)
        causes = " ".join(f"{code}: {message}" for code, message in first_messages.items())
        text = f"{artifact.name} of the job {artifact.job_id} may be incomplete. {causes}"
        # The messages quote the page, and Python prints a warning to the terminal.
        warning = cls("".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text))
        warning.artifact = artifact
        return warning


# By default Python remembers each text that it has shown, and these differ for every job. A program's filters go first.
warnings.simplefilter("always", IncompleteCaptureWarning, append=True)

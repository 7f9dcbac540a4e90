"""The client's read-only views of a job, its error, its warnings and its artifacts."""

from dataclasses import dataclass, field
from typing import Any, Literal

State = Literal["queued", "running", "succeeded", "failed", "cancelled", "expired"]


@dataclass(frozen=True)
class Artifact:
    job_id: str
    name: str
    content_type: str
    bytes: int
    purpose: str


@dataclass(frozen=True)
class JobError:
    kind: str
    code: str
    message: str
    step: int | None
    status: int | None


@dataclass(frozen=True)
class JobWarning:
    code: str
    message: str


@dataclass(frozen=True)
class Job:
    id: str
    state: State
    waiting_for: str | None
    result: dict[str, Any] = field(repr=False)
    error: JobError | None
    warnings: tuple[JobWarning, ...]
    artifacts: tuple[Artifact, ...]
    document: dict[str, Any] = field(repr=False)
    """The API's whole response, including `attempts` and the other fields that have no attribute."""

    @classmethod
    def of(cls, document: dict[str, Any]) -> "Job":
        error = document["error"]
        return cls(
            id=document["id"],
            state=document["state"],
            waiting_for=document["waiting_for"],
            result=document["result"] or {},
            error=error and JobError(error["kind"], error["code"], error["message"], error["step"], error["status"]),
            warnings=tuple(JobWarning(warning["code"], warning["message"]) for warning in document["warnings"]),
            artifacts=tuple(
                Artifact(document["id"], file["name"], file["content_type"], file["bytes"], file["purpose"])
                for file in document["artifacts"]
            ),
            document=document,
        )

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def output(self) -> Artifact | None:
        return next((artifact for artifact in self.artifacts if artifact.purpose == "output"), None)

"""The client's read-only views of a job, its error, its warnings and its artifacts."""

from dataclasses import dataclass, field
from typing import Any, Literal

State = Literal["queued", "running", "succeeded", "failed", "cancelled", "expired"]


@dataclass(frozen=True)
class JobWarning:
    code: str
    message: str


@dataclass(frozen=True)
class Artifact:
    job_id: str
    name: str
    content_type: str
    bytes: int
    purpose: str
    incomplete: bool = False
    """Its job's `incomplete`. It is false for a diagnostic."""
    warnings: tuple[JobWarning, ...] = field(default=(), repr=False)
    """Its job's warnings."""


@dataclass(frozen=True)
class JobError:
    kind: str
    code: str
    message: str
    step: int | None
    status: int | None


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
    incomplete: bool = False
    """It succeeded, but one of its `warnings` says that part of the page was not loaded or not captured."""

    @classmethod
    def of(cls, document: dict[str, Any]) -> "Job":
        error, incomplete = document["error"], bool(document.get("incomplete"))
        warnings = tuple(JobWarning(warning["code"], warning["message"]) for warning in document["warnings"])
        return cls(
            id=document["id"],
            state=document["state"],
            waiting_for=document["waiting_for"],
            result=document["result"] or {},
            error=error and JobError(error["kind"], error["code"], error["message"], error["step"], error["status"]),
            warnings=warnings,
            artifacts=tuple(
                Artifact(
                    job_id=document["id"],
                    name=file["name"],
                    content_type=file["content_type"],
                    bytes=file["bytes"],
                    purpose=file["purpose"],
                    incomplete=incomplete and file["purpose"] != "diagnostic",
                    warnings=warnings,
                )
                for file in document["artifacts"]
            ),
            document=document,
            incomplete=incomplete,
        )

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def output(self) -> Artifact | None:
        return next((artifact for artifact in self.artifacts if artifact.purpose == "output"), None)

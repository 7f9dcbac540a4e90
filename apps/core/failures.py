"""Why an attempt failed: the kind, code and message of a job's error."""

from dataclasses import dataclass
from enum import StrEnum


class ErrorKind(StrEnum):
    APPLICATION = "application"
    TIMEOUT = "timeout"
    NETWORK = "network"
    POLICY = "policy"
    CAPACITY = "capacity"
    INFRASTRUCTURE = "infrastructure"


@dataclass(frozen=True)
class Failure:
    kind: ErrorKind
    code: str
    message: str
    step: int | None = None
    """The failed step, counted from 1."""
    status: int | None = None
    """The HTTP status behind an `http_error`."""
    permanent: bool = False
    """Another attempt would fail in the same way, as with a bad certificate or a redirect loop."""


class JobFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure

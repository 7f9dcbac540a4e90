"""Errors that a user can act on. The API, the console and commands each display them in their own way."""

from collections.abc import Sequence
from dataclasses import dataclass

FieldPath = tuple[str | int, ...]


@dataclass(frozen=True)
class ErrorDetail:
    """One problem with an input, and the path to the field that has it."""

    place: FieldPath
    message: str

    @property
    def field(self) -> str:
        """The path as users write it: `steps[2].selector`."""
        return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.place).removeprefix(".")

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.place else self.message


class Refusal(Exception):
    """The base class of errors that are shown to users, with an HTTP status and an error code."""

    status = 400
    code = "invalid"

    def __init__(self, message: str, *place: str | int, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.faults = [ErrorDetail(place, message)]
        self.retry_after_s = retry_after_s

    def __str__(self) -> str:
        return "; ".join(map(str, self.faults))


class Invalid(Refusal):
    @classmethod
    def of(cls, faults: Sequence[ErrorDetail]) -> "Invalid":
        refusal = cls(faults[0].message)
        refusal.faults = list(faults)
        return refusal


class Forbidden(Refusal):
    status, code = 403, "forbidden"


class DestinationDenied(Refusal):
    status, code = 403, "destination_denied"


class ProfileNotApproved(Refusal):
    status, code = 403, "profile_not_approved"


class NotFound(Refusal):
    status, code = 404, "not_found"


class NoEligibleHost(Refusal):
    status, code = 409, "no_eligible_host"


class IdempotencyConflict(Refusal):
    status, code = 409, "idempotency_conflict"


class Conflict(Refusal):
    """The object is in a state that does not allow the change."""

    status, code = 409, "conflict"


class ConfirmationRequired(Refusal):
    status, code = 409, "confirmation_required"


class EvidenceMissing(Refusal):
    status, code = 409, "evidence_missing"


class EvidenceStale(Refusal):
    status, code = 409, "evidence_stale"


class GateBlocked(Refusal):
    status, code = 409, "gate_blocked"


class AboveEvidence(Refusal):
    status, code = 409, "above_evidence"


class TooLarge(Refusal):
    status, code = 413, "too_large"


class Overloaded(Refusal):
    status = 429
    backlog_s = 0.0
    """How long the jobs that are queued will keep the slots busy, if that is known."""


class QueueFull(Overloaded):
    code = "queue_full"


class CannotStartInTime(Overloaded):
    code = "cannot_start_in_time"


class AdmissionPaused(Refusal):
    status, code = 503, "admission_paused"


class Unavailable(Refusal):
    status, code = 503, "unavailable"


class DatabaseNotSetUp(Unavailable):
    def __init__(self) -> None:
        super().__init__("The database has not been set up yet. `loadline web` does that at its first start.")

"""Deciding whether a failed attempt is retried automatically, and after what backoff. No database access."""

import random
from collections.abc import Collection
from dataclasses import dataclass, replace

from apps.core.failures import ErrorKind, Failure

MAX_BACKOFF_S = 60


@dataclass(frozen=True)
class RetryRules:
    attempts: int
    retry_on: Collection[str]
    repeatable: bool


def get_final_failure(failure: Failure, *, attempt: int, may_have_acted: bool, rules: RetryRules) -> Failure | None:
    """Return the failure that the job ends with, or None if it should be retried."""
    retryable = failure.kind in rules.retry_on and not failure.permanent and attempt < rules.attempts
    if may_have_acted and not rules.repeatable and (retryable or failure.kind == ErrorKind.INFRASTRUCTURE):
        message = f"{failure.message} The job may already have acted on the site, and is not `repeatable`."
        return replace(failure, code="outcome_unknown", message=message)
    return None if retryable else failure


def get_backoff_s(first_s: float, attempt: int) -> float:
    return min(MAX_BACKOFF_S, first_s * 2.0 ** (attempt - 1)) * random.uniform(0.5, 1)

"""Classify the outcome of a send, and compute when to retry. Nothing here uses the database."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import Enum, auto

SEND_TIMEOUT_S = 10
"""The deadline for a whole request and its response."""
SET_ASIDE_AFTER = 3
FAILING_AFTER = 3
"""A receiver is failing once one delivery has failed this many times."""
MAX_REJECTIONS = 8
MAX_BACKOFF_S = 600
MAX_SET_ASIDE_S = 300
MAX_RETRY_AFTER_S = 3600
_FAILURES_PER_TIMEOUT = 5
"""One timeout counts as this many quick failures, since it has blocked a lane."""
_SLACK_ERROR_CODE = re.compile(r"[a-z]{1,15}(_[a-z]{1,15}){1,5}")


class SendResult(Enum):
    DELIVERED = auto()
    REJECTED = auto()
    """The receiver is up but rejected this delivery, perhaps during a deploy or for a wrong secret. It is retried."""
    REFUSED = auto()
    """A permanent failure, which is not retried."""
    DENIED = auto()
    FAILED = auto()
    HUNG = auto()


@dataclass(frozen=True)
class SendOutcome:
    result: SendResult
    error: str = ""
    """Written by Loadline. A library's message may quote the URL, and a receiver's may contain anything."""
    retry_after_s: float = 0

    @property
    def is_receiver_failure(self) -> bool:
        return self.result in (SendResult.FAILED, SendResult.HUNG)


HUNG = SendOutcome(SendResult.HUNG, f"There was no answer within {SEND_TIMEOUT_S} s.")


def classify_status(status: int, retry_after: str, now: datetime) -> SendOutcome:
    if 200 <= status < 300:
        return SendOutcome(SendResult.DELIVERED)
    error = f"The receiver answered HTTP {status}."
    if 300 <= status < 400:
        return SendOutcome(SendResult.REFUSED, f"{error} Redirects are not followed, so give the final URL.")
    if status == 410:
        return SendOutcome(SendResult.REFUSED, error)
    result = SendResult.REJECTED if status < 500 and status not in (408, 429) else SendResult.FAILED
    return SendOutcome(result, error, parse_retry_after(retry_after, now))


def with_slack_error(outcome: SendOutcome, body: bytes) -> SendOutcome:
    """Add the error in Slack's response body: a bare code, or JSON with `"ok": false`, which comes with HTTP 200."""
    code = body.decode(errors="replace").strip()
    is_delivered = outcome.result == SendResult.DELIVERED
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(body), dict) and document.get("ok") is False:
            code = str(document.get("error"))
            if is_delivered:
                outcome, is_delivered = SendOutcome(SendResult.REJECTED, "The receiver answered with an error."), False
    if is_delivered or not _SLACK_ERROR_CODE.fullmatch(code):
        return outcome
    return replace(outcome, error=f"{outcome.error} Slack's error code is {code}.")


def parse_retry_after(header: str, now: datetime) -> float:
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        if header.isdecimal():
            seconds = float(header)
        else:
            at = parsedate_to_datetime(header)
            seconds = (at.replace(tzinfo=at.tzinfo or UTC) - now).total_seconds()
    return min(max(seconds, 0), MAX_RETRY_AFTER_S)


def compute_backoff_s(outcome: SendOutcome, attempts: int) -> float:
    return max(outcome.retry_after_s, min(MAX_BACKOFF_S, 1 << min(attempts - 1, 20)))


def count_failures(outcome: SendOutcome, failures: int, *, is_first_attempt: bool) -> int:
    if outcome.result == SendResult.HUNG:
        return max(failures + 1, _FAILURES_PER_TIMEOUT)
    return failures + 1 if is_first_attempt else failures


def compute_set_aside_s(outcome: SendOutcome, failures: int) -> float:
    """Return how long to send nothing at all to the receiver."""
    backoff_s = min(MAX_SET_ASIDE_S, 1 << min(failures, 20)) if failures >= SET_ASIDE_AFTER else 0
    return max(outcome.retry_after_s, backoff_s)

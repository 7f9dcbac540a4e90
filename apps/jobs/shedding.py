"""Repeating a refusal for a moment, so that under overload the host's CPU goes to jobs and not to saying no."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from apps.core.errors import Overloaded

STREAK = 5
"""So many refusals in quick succession are overload. Fewer are each judged afresh."""
LONGEST_S = 0.5
"""Less than any `Retry-After`, so a caller who waits as told never meets a repeat of their own refusal."""
_QUIET_S = 1
_MOST_KINDS = 1000


class _Last(NamedTuple):
    at: float
    streak: int
    refusal: type[Overloaded]
    message: str
    retry_after_s: int | None
    stands_s: float


_last: dict[Hashable, _Last] = {}


@contextmanager
def among(alike: Hashable) -> Iterator[None]:
    """`alike` is the same for jobs that would get the same answer."""
    last, now = _last.get(alike), time.monotonic()
    if last and last.streak >= STREAK and now < last.at + last.stands_s:
        raise last.refusal(last.message, retry_after_s=last.retry_after_s)
    try:
        yield
    except Overloaded as refusal:
        if len(_last) >= _MOST_KINDS:
            _last.clear()
        streak = last.streak + 1 if last and now < last.at + _QUIET_S else 1
        # Only for a small part of what is queued, so that no slot goes idle behind a stale refusal.
        stands_s = min(LONGEST_S, refusal.backlog_s / 4)
        _last[alike] = _Last(now, streak, type(refusal), str(refusal), refusal.retry_after_s, stands_s)
        raise

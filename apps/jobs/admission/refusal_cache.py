"""Repeating a refusal for a moment, so that under overload the host's CPU goes to jobs and not to saying no."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from apps.core.errors import Overloaded

MIN_STREAK = 5
"""So many refusals in quick succession are overload. Fewer are each judged afresh."""
MAX_TTL_S = 0.5
"""Less than any `Retry-After`, so a caller who waits as told never meets a repeat of their own refusal."""
_STREAK_GAP_S = 1
_MAX_ENTRIES = 1000


class _CachedRefusal(NamedTuple):
    at: float
    streak: int
    refusal: type[Overloaded]
    message: str
    retry_after_s: int | None
    ttl_s: float


_cache: dict[Hashable, _CachedRefusal] = {}


@contextmanager
def cache_refusals(alike: Hashable) -> Iterator[None]:
    """`alike` is the same for jobs that would get the same answer."""
    last, now = _cache.get(alike), time.monotonic()
    if last and last.streak >= MIN_STREAK and now < last.at + last.ttl_s:
        raise last.refusal(last.message, retry_after_s=last.retry_after_s)
    try:
        yield
    except Overloaded as refusal:
        if len(_cache) >= _MAX_ENTRIES:
            _cache.clear()
        streak = last.streak + 1 if last and now < last.at + _STREAK_GAP_S else 1
        # Only for a small part of what is queued, so that no slot goes idle behind a stale refusal.
        stands_s = min(MAX_TTL_S, refusal.backlog_s / 4)
        _cache[alike] = _CachedRefusal(now, streak, type(refusal), str(refusal), refusal.retry_after_s, stands_s)
        raise

"""Caching an overload refusal briefly, so that the host's CPU goes to running jobs and not to refusing them."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from apps.core.errors import Overloaded
from apps.jobs.admission.parsing import JobRequest
from apps.policies.models import WorkloadClass

MIN_STREAK = 5
"""A refusal is cached only after this many in quick succession."""
MAX_TTL_S = 0.5
"""Shorter than any `Retry-After`, so a client that honours it never gets its own cached refusal."""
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
_refused_classes: dict[str, WorkloadClass] = {}


def get_refused_class(name: str) -> WorkloadClass | None:
    """Return the class as it was loaded for its latest overload refusal."""
    return _refused_classes.get(name)


@contextmanager
def cache_refusals(workload_class: WorkloadClass, request: JobRequest) -> Iterator[None]:
    """Raise the cached refusal of similar jobs, or run the block and cache its Overloaded."""
    key = workload_class.pk, request.region, request.identity, request.start_within_s, request.not_before
    last, now = _cache.get(key), time.monotonic()
    if last and last.streak >= MIN_STREAK and now < last.at + last.ttl_s:
        raise last.refusal(last.message, retry_after_s=last.retry_after_s)
    try:
        yield
    except Overloaded as refusal:
        if len(_cache) >= _MAX_ENTRIES:
            _cache.clear()
        _refused_classes[workload_class.name] = workload_class
        streak = last.streak + 1 if last and now < last.at + _STREAK_GAP_S else 1
        # Cache for only a fraction of the backlog, so that a stale refusal never leaves a slot idle.
        ttl_s = min(MAX_TTL_S, refusal.backlog_s / 4)
        _cache[key] = _CachedRefusal(now, streak, type(refusal), str(refusal), refusal.retry_after_s, ttl_s)
        raise

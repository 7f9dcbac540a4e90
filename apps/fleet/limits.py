"""Computing how many jobs of a class may run on one host. No database access."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from apps.core.units import MB
from apps.fleet.models import LimitBasis, MarginAction

CONTEXTS_PER_CORE = 2
MEMORY_PER_CONTEXT = 256 * MB
MEMORY_KEPT_FREE = 512 * MB
"""For the browser itself, its driver, and a margin."""
MAX_PER_GROUP = 8
"""Until a person approves more, this is the most jobs that one browser crash can lose."""
MAX_MEASURED_PER_GROUP = 16
"""Each further group costs a worker, a driver and a browser, which use as much memory as several pages."""


def provisional_limit(cpus: float, memory_available_bytes: int) -> int:
    by_memory = (memory_available_bytes - MEMORY_KEPT_FREE) // MEMORY_PER_CONTEXT
    return max(1, min(int(cpus * CONTEXTS_PER_CORE), by_memory))


@dataclass(frozen=True)
class EffectiveLimit:
    """The limit of one class on one host and release."""

    per_host: int
    """0 while the class is kept off the host."""
    per_group: int
    carried: int
    """How many of the class's jobs would fill the host. Each uses 1/carried of it, which no other job can use."""
    basis: str = LimitBasis.PROVISIONAL
    ceiling: int | None = None
    """The maximum of running jobs in the whole fleet."""
    emergency_memory: float = 0
    on_margin_lost: str = ""


def build_provisional(limit: int) -> EffectiveLimit:
    return EffectiveLimit(limit, min(limit, MAX_PER_GROUP), limit)


class StoredLimit(NamedTuple):
    """A Limit row that is in force."""

    region_id: int
    release_id: int
    was_release_active: bool
    shape: str
    basis: str
    per_host: int
    per_group: int
    carried: int | None
    ceiling: int | None
    emergency_memory: float
    on_margin_lost: str


def resolve(
    limits: Sequence[StoredLimit], region_id: int, release_id: int, shape: str, unmeasured: int
) -> EffectiveLimit:
    """Return the limit for a region, release and host shape, given all the stored limits of one class.

    If none was approved for exactly that combination, the lowest of them caps `unmeasured`, the provisional limit.
    """
    own = [limit for limit in limits if limit.release_id == release_id]
    others = [limit for limit in limits if limit.release_id != release_id and limit.was_release_active]
    # A release with no limits inherits those of past and present active releases. A limit with no shape always applies.
    limits = own + [limit for limit in others if not own or not limit.shape]
    ceiling = min((limit.ceiling for limit in limits if limit.ceiling), default=None)
    for limit in own:
        if (limit.region_id, limit.shape) == (region_id, shape):
            figures = limit.per_host, limit.per_group, limit.carried or limit.per_host
            return EffectiveLimit(*figures, limit.basis, ceiling, limit.emergency_memory, limit.on_margin_lost)
    per_host = min([unmeasured, *(limit.per_host for limit in limits)])
    strictest = max(limits, key=lambda limit: limit.emergency_memory, default=None)
    return EffectiveLimit(
        per_host,
        per_group=min([per_host, MAX_PER_GROUP, *(limit.per_group for limit in limits)]),
        carried=min([unmeasured, *(limit.carried for limit in limits if limit.carried)]),
        ceiling=ceiling,
        emergency_memory=strictest.emergency_memory if strictest else 0,
        on_margin_lost=strictest.on_margin_lost if strictest else "",
    )


def halve(limit: EffectiveLimit) -> EffectiveLimit:
    ceiling = limit.ceiling and max(1, limit.ceiling // 2)
    return replace(limit, per_host=max(1, limit.per_host // 2), ceiling=ceiling)


def apply_memory_pressure(
    limit: EffectiveLimit, memory_share: float, action: str | None, *, is_diverted: bool
) -> EffectiveLimit:
    """Lower the limit for memory pressure. `action` is that of the class's open breach on the host, if any."""
    if memory_share < limit.emergency_memory or (action == MarginAction.DIVERT and is_diverted):
        return replace(limit, per_host=0)
    if action in (MarginAction.REDUCE, MarginAction.DIVERT):
        return replace(limit, per_host=max(1, limit.per_host // 2))
    return limit

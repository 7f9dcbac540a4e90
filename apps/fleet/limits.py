"""What a class may run on one host. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from apps.fleet.models import LimitBasis, MarginAction
from apps.jobspec.attempt import MB

CONTEXTS_PER_CORE = 2
MEMORY_PER_CONTEXT = 256 * MB
MEMORY_KEPT_FREE = 512 * MB
"""For the browser itself, its driver, and a margin."""
MAX_PER_GROUP = 8
"""The jobs that one browser's death can take with it, until a person approves more."""
MAX_MEASURED_PER_GROUP = 16
"""Each further group costs a worker, a driver and a browser: as much memory as several pages."""


def provisional_limit(cpus: float, memory_available_bytes: int) -> int:
    by_memory = (memory_available_bytes - MEMORY_KEPT_FREE) // MEMORY_PER_CONTEXT
    return max(1, min(int(cpus * CONTEXTS_PER_CORE), by_memory))


@dataclass(frozen=True)
class EffectiveLimit:
    per_host: int
    """0 while the class is kept off the host."""
    per_group: int
    carried: int
    """Each job takes one part in this many of the host, and the parts of all classes add up to one host at most."""
    basis: str = LimitBasis.PROVISIONAL
    ceiling: int | None = None
    """For the whole fleet."""
    emergency_memory: float = 0
    on_margin_lost: str = ""


def build_provisional(limit: int) -> EffectiveLimit:
    return EffectiveLimit(limit, min(limit, MAX_PER_GROUP), limit)


class StoredLimit(NamedTuple):
    """A limit in force."""

    region_id: int
    release_id: int
    is_proven: bool
    """Its release is, or has been, active."""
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
    """`limits` are one class's. Where none was approved for this place, the lowest of them caps the provisional."""
    own = [it for it in limits if it.release_id == release_id]
    inherited = [it for it in limits if it.is_proven and (not own or not it.shape) and it not in own]
    ceiling = min((it.ceiling for it in [*own, *inherited] if it.ceiling), default=None)
    for it in own:
        if (it.region_id, it.shape) == (region_id, shape):
            figures = it.per_host, it.per_group, it.carried or it.per_host
            return EffectiveLimit(*figures, it.basis, ceiling, it.emergency_memory, it.on_margin_lost)
    limits = [*own, *inherited]
    per_host = min([unmeasured, *(it.per_host for it in limits)])
    strictest = max(limits, key=lambda it: it.emergency_memory, default=None)
    return EffectiveLimit(
        per_host,
        per_group=min([per_host, MAX_PER_GROUP, *(it.per_group for it in limits)]),
        carried=min([unmeasured, *(it.carried for it in limits if it.carried)]),
        ceiling=ceiling,
        emergency_memory=strictest.emergency_memory if strictest else 0,
        on_margin_lost=strictest.on_margin_lost if strictest else "",
    )


def halve(allowed: EffectiveLimit) -> EffectiveLimit:
    ceiling = allowed.ceiling and max(1, allowed.ceiling // 2)
    return replace(allowed, per_host=max(1, allowed.per_host // 2), ceiling=ceiling)


def apply_memory_pressure(
    allowed: EffectiveLimit, memory_share: float, action: str | None, *, is_diverted: bool
) -> EffectiveLimit:
    """`action` is that of the class's open breach on the host, if it has one."""
    if memory_share < allowed.emergency_memory or (action == MarginAction.DIVERT and is_diverted):
        return replace(allowed, per_host=0)
    if action in (MarginAction.REDUCE, MarginAction.DIVERT):
        return replace(allowed, per_host=max(1, allowed.per_host // 2))
    return allowed

"""The slots that classes could use now, if hosts were no obstacle. Pure."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Hindrance = Literal["pause", "identity", "route", "ceiling"]
WINDOW_S = 300
"""Arrivals are counted over this long."""


class Traffic(NamedTuple):
    """The jobs of one identity, or all those that have none."""

    rate: float = 0
    queued: int = 0
    running: int = 0


class RouteBounds(NamedTuple):
    name: str
    max_jobs: float = math.inf
    starts_per_s: float = math.inf


@dataclass(frozen=True)
class Work:
    mean_s: float
    clear_s: float
    """The time in which its backlog should be gone."""
    route: RouteBounds
    traffic: Mapping[int | None, Traffic] = field(default_factory=dict)
    """By the identity's id."""
    peak_rate: float = 0
    identity_slots: float = math.inf
    """What its identities allow at a peak."""
    ceiling: float = math.inf
    is_paused: bool = False


class Want(NamedTuple):
    slots: float
    held_by: Hindrance | None = None
    """What keeps it from using more, and no host would mend."""


def _own(work: Work, reserve: float) -> Want:
    if work.is_paused:
        return Want(0, "pause")
    wished = usable = 0.0
    for identity, it in work.traffic.items():
        # Jobs that outlast the window are counted where they run: one arrival in it is not a steady stream.
        steady = max(it.rate * min(work.mean_s, WINDOW_S) * (1 + reserve), it.running)
        slots = steady + it.queued * min(1, work.mean_s / work.clear_s)
        wished += slots
        usable += slots if identity is None else min(1, slots)
    peak = work.peak_rate * work.mean_s * (1 + reserve)
    wished, usable = max(wished, peak), max(usable, min(peak, work.identity_slots))
    if usable > work.ceiling:
        return Want(work.ceiling, "ceiling")
    return Want(usable, "identity" if usable < wished else None)


def wants(works: Sequence[Work], reserve: float) -> list[Want]:
    """The reserve is added before the ceilings, or it would ask for a host that no job could use."""
    own = [_own(it, reserve) for it in works]
    slots: dict[RouteBounds, float] = defaultdict(float)
    starts: dict[RouteBounds, float] = defaultdict(float)
    for work, want in zip(works, own, strict=True):
        slots[work.route] += want.slots
        starts[work.route] += want.slots / work.mean_s

    def within(route: RouteBounds, want: Want) -> Want:
        share = min(route.max_jobs / slots[route], route.starts_per_s / starts[route]) if want.slots else 1
        return Want(want.slots * share, "route") if share < 1 else want

    return [within(work.route, want) for work, want in zip(works, own, strict=True)]

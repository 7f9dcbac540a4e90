"""Compute how many slots each class could use now, given unlimited hosts."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Constraint = Literal["pause", "identity", "route", "ceiling"]
ARRIVAL_WINDOW_S = 300


class JobCounts(NamedTuple):
    """The jobs of one identity, or all the jobs that have no identity."""

    rate: float = 0
    queued: int = 0
    running: int = 0


class RouteLimits(NamedTuple):
    name: str
    max_jobs: float = math.inf
    starts_per_s: float = math.inf


@dataclass(frozen=True)
class ClassWorkload:
    mean_s: float
    clear_s: float
    """The time within which the backlog should be cleared."""
    route: RouteLimits
    traffic: Mapping[int | None, JobCounts] = field(default_factory=dict)
    """Keyed by identity id."""
    peak_rate: float = 0
    identity_slots: float = math.inf
    """The concurrency that the class's identities allow during a peak."""
    ceiling: float = math.inf
    is_paused: bool = False


class SlotDemand(NamedTuple):
    slots: float
    held_by: Constraint | None = None
    """What stops the class from using more slots, if adding hosts would not help."""


def _compute_class_demand(work: ClassWorkload, reserve: float) -> SlotDemand:
    if work.is_paused:
        return SlotDemand(0, "pause")
    wanted = usable = 0.0
    for identity, counts in work.traffic.items():
        # Jobs longer than the window are counted as running jobs: one arrival in the window is not a steady rate.
        steady = max(counts.rate * min(work.mean_s, ARRIVAL_WINDOW_S) * (1 + reserve), counts.running)
        slots = steady + counts.queued * min(1, work.mean_s / work.clear_s)
        wanted += slots
        usable += slots if identity is None else min(1, slots)
    peak = work.peak_rate * work.mean_s * (1 + reserve)
    wanted, usable = max(wanted, peak), max(usable, min(peak, work.identity_slots))
    if usable > work.ceiling:
        return SlotDemand(work.ceiling, "ceiling")
    return SlotDemand(usable, "identity" if usable < wanted else None)


def compute_slot_demands(workloads: Sequence[ClassWorkload], reserve: float) -> list[SlotDemand]:
    """Return each class's demand. Ceilings also cap the reserve, which would otherwise ask for unusable hosts."""
    demands = [_compute_class_demand(workload, reserve) for workload in workloads]
    slots: dict[RouteLimits, float] = defaultdict(float)
    starts: dict[RouteLimits, float] = defaultdict(float)
    for work, demand in zip(workloads, demands, strict=True):
        slots[work.route] += demand.slots
        starts[work.route] += demand.slots / work.mean_s

    def apply_route_limits(route: RouteLimits, demand: SlotDemand) -> SlotDemand:
        share = min(route.max_jobs / slots[route], route.starts_per_s / starts[route]) if demand.slots else 1
        return SlotDemand(demand.slots * share, "route") if share < 1 else demand

    return [apply_route_limits(work.route, demand) for work, demand in zip(workloads, demands, strict=True)]

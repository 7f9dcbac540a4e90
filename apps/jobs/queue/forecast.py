"""Estimating how fast a class's queue drains, and how long a new job would wait. No database access.

The estimates are optimistic, because an unnecessary refusal is worse than a rare expired job.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backlog:
    due: int
    """The jobs that are due. All the jobs of one identity count as one, since they run one at a time."""
    of_identity: int
    """The queued jobs of the new job's own identity."""


@dataclass(frozen=True)
class ClassCapacity:
    hold_s: float
    """How long the class's recent attempts have held their slots."""
    slots: int
    """The slots of the hosts that could start the class's jobs now."""
    free_slots: float
    """The slots that the class could take now."""
    weight: int
    other_slots: float
    """The slots that other classes hold."""
    other_weight: int
    starts_per_s: float
    """The start rate that those hosts' pacing allows."""
    max_slots: float
    """The maximum that the class's limits and its route allow it to hold."""
    route_starts_per_s: float
    route_starts_left: float
    """The starts that the route still allows in the current minute."""


def _get_bottlenecks(capacity: ClassCapacity) -> list[tuple[float, float]]:
    """Return, for each bottleneck, how many jobs it admits at once and how many per second after that."""
    by_weight = capacity.slots * capacity.weight / (capacity.weight + capacity.other_weight)
    slots = min(max(capacity.slots - capacity.other_slots, by_weight), capacity.max_slots)
    return [
        # Little's law. Counting finished jobs instead would mistake a quiet minute for a slow system.
        (min(capacity.free_slots, capacity.max_slots), slots / capacity.hold_s),
        (0, capacity.starts_per_s),
        (capacity.route_starts_left, capacity.route_starts_per_s),
    ]


def estimate_jobs_per_s(capacity: ClassCapacity) -> float:
    return min(per_s for _, per_s in _get_bottlenecks(capacity))


def estimate_wait_s(backlog: Backlog, capacity: ClassCapacity) -> float:
    waits = (max(0, backlog.due - at_once) / per_s for at_once, per_s in _get_bottlenecks(capacity))
    return max(backlog.of_identity * capacity.hold_s, *waits)

"""How fast a class's queue drains, and so how long a new job would wait. Pure.

Where it must guess it guesses fast, since a refusal that was not needed is worse than a rare expiry.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backlog:
    due: int
    """An identity's jobs count as one: the others hold nobody up."""
    of_identity: int
    """Those of the new job's own identity."""


@dataclass(frozen=True)
class ClassCapacity:
    hold_s: float
    """How long the class's recent attempts have held their slots."""
    slots: int
    """On the hosts that could start its jobs now."""
    free_slots: float
    """Those that the class could take now."""
    weight: int
    other_slots: float
    """Those that other classes hold."""
    other_weight: int
    starts_per_s: float
    """What those hosts' pacing allows."""
    max_slots: float
    """What the class's own limits, and its route, let it hold."""
    route_starts_per_s: float
    route_starts_left: float
    """In the present minute."""


def _get_bottlenecks(supply: ClassCapacity) -> list[tuple[float, float]]:
    """For each thing that can hold jobs back: how many it lets through at once, and how many a second after that."""
    by_weight = supply.slots * supply.weight / (supply.weight + supply.other_weight)
    slots = min(max(supply.slots - supply.other_slots, by_weight), supply.max_slots)
    return [
        # By Little's law. Counting finished jobs instead would take a quiet minute for a slow system.
        (min(supply.free_slots, supply.max_slots), slots / supply.hold_s),
        (0, supply.starts_per_s),
        (supply.route_starts_left, supply.route_starts_per_s),
    ]


def estimate_jobs_per_s(supply: ClassCapacity) -> float:
    return min(per_s for _, per_s in _get_bottlenecks(supply))


def estimate_wait_s(backlog: Backlog, supply: ClassCapacity) -> float:
    waits = (max(0, backlog.due - at_once) / per_s for at_once, per_s in _get_bottlenecks(supply))
    return max(backlog.of_identity * supply.hold_s, *waits)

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
class Supply:
    hold_s: float
    """How long the class's recent attempts have held their slots."""
    slots: int
    """On the hosts that could start its jobs now."""
    free_slots: float
    """Those that the class could take now."""
    weight: int
    rival_slots: float
    """Those that other classes hold."""
    rival_weight: int
    starts_per_s: float
    """What those hosts' pacing allows."""
    most_slots: float
    """What the class's own limits, and its route, let it hold."""
    route_starts_per_s: float
    route_starts_left: float
    """In the present minute."""


def _limits(supply: Supply) -> list[tuple[float, float]]:
    """For each thing that can hold jobs back: how many it lets through at once, and how many a second after that."""
    by_weight = supply.slots * supply.weight / (supply.weight + supply.rival_weight)
    slots = min(max(supply.slots - supply.rival_slots, by_weight), supply.most_slots)
    return [
        # By Little's law. Counting finished jobs instead would take a quiet minute for a slow system.
        (min(supply.free_slots, supply.most_slots), slots / supply.hold_s),
        (0, supply.starts_per_s),
        (supply.route_starts_left, supply.route_starts_per_s),
    ]


def jobs_per_s(supply: Supply) -> float:
    return min(per_s for _, per_s in _limits(supply))


def wait_s(backlog: Backlog, supply: Supply) -> float:
    waits = (max(0, backlog.due - at_once) / per_s for at_once, per_s in _limits(supply))
    return max(backlog.of_identity * supply.hold_s, *waits)

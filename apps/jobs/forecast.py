"""How fast a class's queue drains, and so how long a new job would wait. Pure.

Where it must guess it guesses fast: a job that is accepted may still expire, but none is refused that could have run.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backlog:
    ahead: int
    """Jobs that are due and have no free slot to go to. An identity's count as one: the others hold nobody up."""
    of_identity: int
    """Those of the new job's own identity."""


@dataclass(frozen=True)
class Supply:
    hold_s: float
    """How long the class's recent attempts have held their slots."""
    slots: int
    """On the hosts that could start its jobs now."""
    weight: int
    rival_slots: int
    """Those of them that other classes hold."""
    rival_weight: int
    starts_per_s: float
    """What those hosts' pacing and the route's ceiling allow."""
    route_slots: int | None = None


def jobs_per_s(supply: Supply) -> float:
    """By Little's law. Counting finished jobs instead would take a quiet minute for a slow system."""
    by_weight = supply.slots * supply.weight / (supply.weight + supply.rival_weight)
    slots = max(supply.slots - supply.rival_slots, by_weight)
    return min(min(slots, supply.route_slots or slots) / supply.hold_s, supply.starts_per_s)


def wait_s(backlog: Backlog, supply: Supply) -> float:
    return max(backlog.ahead / jobs_per_s(supply), backlog.of_identity * supply.hold_s)

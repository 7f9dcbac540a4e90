"""Compute how classes share hosts by fractions. The amounts in one call are either all rates or all slots."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from apps.capacity.planner.arithmetic import round_off


class HostCapacity(NamedTuple):
    """One host's capacity for one class."""

    limit: float
    """The amount that the class's limit allows."""
    carried: float
    """The amount that would use the whole host."""


class ClassLoad(NamedTuple):
    amount: float
    capacities: Mapping[str, HostCapacity]
    """Keyed by host name."""

    def without(self, host: str) -> "ClassLoad":
        return ClassLoad(self.amount, {name: capacity for name, capacity in self.capacities.items() if name != host})


def compute_spare_capacity(capacities: Mapping[str, HostCapacity], rivals: Iterable[ClassLoad]) -> float:
    """Return the capacity left for a class after its rivals take theirs. Rivals first fill hosts that it cannot use."""
    free: dict[str, float] = defaultdict(lambda: 1.0)

    def get_room(name: str, capacity: HostCapacity) -> float:
        return min(capacity.limit, max(0, free[name]) * capacity.carried)

    for rival in sorted(rivals, key=lambda load: len(load.capacities)):
        left = rival.amount
        for is_shared in (False, True):
            names = [name for name in rival.capacities if (name in capacities) == is_shared]
            spaces = {name: get_room(name, rival.capacities[name]) for name in names}
            if total := sum(spaces.values()):
                for name, space in spaces.items():
                    free[name] -= min(1, left / total) * space / rival.capacities[name].carried
                left = max(0, left - total)
    return round(round_off(sum(get_room(name, capacity) for name, capacity in capacities.items())), 12)


def count_hosts_needed(loads: Iterable[tuple[float, HostCapacity]]) -> int:
    """Return how many identical hosts fit the sum of the loads, with each class within its own limit."""
    loads = list(loads)
    by_fractions = sum(amount / capacity.carried for amount, capacity in loads)
    return math.ceil(round_off(max([by_fractions, *(amount / capacity.limit for amount, capacity in loads)])))

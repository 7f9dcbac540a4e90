"""Classes on the same hosts, each taking fractions of them. Pure. Amounts are all rates, or all slots."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from apps.capacity.planner.arithmetic import round_off, round_up


class HostCapacity(NamedTuple):
    """What one host can do for one class."""

    most: float
    """Within the class's limit."""
    carried: float
    """The amount that would take the whole host."""


class ClassLoad(NamedTuple):
    amount: float
    capacities: Mapping[str, HostCapacity]
    """By the host's name."""

    def without(self, host: str) -> "ClassLoad":
        return ClassLoad(self.amount, {name: it for name, it in self.capacities.items() if name != host})


def compute_spare_capacity(offers: Mapping[str, HostCapacity], rivals: Iterable[ClassLoad]) -> float:
    """What is left for a class once the others have their part. They fill the hosts that it cannot use first."""
    free: dict[str, float] = defaultdict(lambda: 1.0)

    def open_to(name: str, offer: HostCapacity) -> float:
        return min(offer.most, max(0, free[name]) * offer.carried)

    for rival in sorted(rivals, key=lambda it: len(it.capacities)):
        left = rival.amount
        for is_shared in (False, True):
            spaces = {name: open_to(name, it) for name, it in rival.capacities.items() if (name in offers) == is_shared}
            if total := sum(spaces.values()):
                for name, space in spaces.items():
                    free[name] -= min(1, left / total) * space / rival.capacities[name].carried
                left = max(0, left - total)
    return round(round_off(sum(open_to(name, it) for name, it in offers.items())), 12)


def count_hosts_needed(loads: Iterable[tuple[float, HostCapacity]]) -> int:
    """Hosts that are alike: enough for the sum of the fractions, and for each class within its own limit."""
    loads = list(loads)
    by_fractions = sum(amount / offer.carried for amount, offer in loads)
    return round_up(max([by_fractions, *(amount / offer.most for amount, offer in loads)]))

"""Which class gets a host's next slot, and in which group. Pure: `claiming` takes the snapshot and commits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

LONGEST_DEBT_S = 30
"""One very long job costs its class no more than this much of the others' turn, so no class waits for ever."""
SLACK_S = 3
"""A lead of this much slot time does not count as being ahead."""


@dataclass(frozen=True)
class Contender:
    """A class that may run on the host and has a job that could start."""

    class_id: int
    pool: str
    needs_sandbox: bool
    weight: int
    waiting_since: datetime
    is_held_back: bool = False
    """By its route's ceiling. It keeps its account meanwhile."""


@dataclass(frozen=True)
class Opening:
    """A group that is answering and has a free slot."""

    group_id: int
    pool: str
    sandboxed: bool

    def suits(self, contender: Contender) -> bool:
        return self.pool == contender.pool and (self.sandboxed or not contender.needs_sandbox)


@dataclass(frozen=True)
class Shares:
    """What the classes that compete for a host have had: seconds of a slot, divided by their weight."""

    used: Mapping[int, float]
    running: Mapping[int, int]
    """Since `at`."""
    at: float

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Shares":
        return cls(dict(stored.get("used", ())), dict(stored.get("running", ())), stored.get("at", 0))

    def stored(self) -> dict[str, Any]:
        return {"used": list(self.used.items()), "running": list(self.running.items()), "at": self.at}

    def brought_to(self, now: float, contenders: Sequence[Contender], running: Mapping[int, int]) -> "Shares":
        """A class that had nothing waiting starts level with the others: idleness earns no credit."""
        used = {
            it.class_id: self.used[it.class_id] + self.running.get(it.class_id, 0) * (now - self.at) / it.weight
            for it in contenders
            if it.class_id in self.used
        }
        least = min(used.values(), default=0)
        most = LONGEST_DEBT_S / max(it.weight for it in contenders)
        return Shares({it.class_id: min(used.get(it.class_id, least) - least, most) for it in contenders}, running, now)


def rank(
    contenders: Sequence[Contender], openings: Sequence[Opening], shares: Shares, limit: int, asking: int
) -> list[tuple[int, int]]:
    """Class and group, best first. A class that no group suits is left out.

    First come the classes that hold fewer whole slots than their weight gives them, and otherwise whoever has had the
    least time. Under a ceiling or slow pacing a class may never get those slots, so its claim ends once it is ahead.
    """
    weights = sum(it.weight for it in contenders)
    slack = SLACK_S / max((it.weight for it in contenders), default=1)

    def order(it: Contender) -> tuple[bool, float, float, datetime]:
        running, used = shares.running.get(it.class_id, 0), shares.used[it.class_id]
        is_owed = running < limit * it.weight // weights and used <= slack
        return not is_owed, running / it.weight if is_owed else 0, used, it.waiting_since

    ranked = []
    for contender in sorted(contenders, key=order):
        suited = [opening.group_id for opening in openings if opening.suits(contender)]
        if suited and not contender.is_held_back:
            ranked.append((contender.class_id, asking if asking in suited else suited[0]))
    return ranked

"""Which class gets a host's next slot, and in which group. Pure: `claiming` takes the snapshot and commits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Contender:
    """A class that may run on the host and has a job that could start."""

    class_id: int
    pool: str
    needs_sandbox: bool
    weight: int
    waiting_since: datetime


@dataclass(frozen=True)
class Opening:
    """A group that is answering and has a free slot."""

    group_id: int
    pool: str
    sandboxed: bool

    def suits(self, contender: Contender) -> bool:
        return self.pool == contender.pool and (self.sandboxed or not contender.needs_sandbox)


def rank(
    contenders: Sequence[Contender], openings: Sequence[Opening], running: Mapping[int, int], asking: int
) -> list[tuple[int, int]]:
    """Class and group, best first: the least running for its weight, then the longest wait.

    A class with nothing running comes before any that has, so none starves. One that no group suits is left out.
    """
    ranked = []
    for contender in sorted(contenders, key=lambda it: (running.get(it.class_id, 0) / it.weight, it.waiting_since)):
        suited = [opening.group_id for opening in openings if opening.suits(contender)]
        if suited:
            ranked.append((contender.class_id, asking if asking in suited else suited[0]))
    return ranked

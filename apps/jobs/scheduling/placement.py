"""Which class gets a host's next slot, and in which group. Pure: `claiming` takes the snapshot and commits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from apps.fleet.limits import EffectiveLimit

_ROUNDING = 1e-9
MAX_DEBT_S = 30
"""One very long job costs its class no more than this much of the others' turn, so no class waits for ever."""
SLACK_S = 3
"""A lead of this much slot time does not count as being ahead."""


@dataclass(frozen=True)
class WaitingClass:
    """A class that may run on the host and has a job that could start."""

    class_id: int
    pool: str
    needs_sandbox: bool
    weight: int
    waiting_since: datetime
    limits_by_release: Mapping[int, EffectiveLimit]
    """By the id of each release that it may start on."""
    is_at_ceiling: bool = False
    """By a ceiling. It keeps its account meanwhile."""
    ceiling: int | None = None


@dataclass(frozen=True)
class UsedSlot:
    """A slot that is in use, with the parts of its host and of its group that it takes."""

    class_id: int
    release_id: int
    group_id: int
    host_share: float
    group_share: float


@dataclass(frozen=True)
class AvailableGroup:
    """A group that is answering."""

    group_id: int
    release_id: int
    pool: str
    sandboxed: bool

    def can_run(self, contender: WaitingClass) -> bool:
        is_safe = self.sandboxed or not contender.needs_sandbox
        return self.pool == contender.pool and self.release_id in contender.limits_by_release and is_safe


def is_full(taken: Sequence[UsedSlot]) -> bool:
    return sum(it.host_share for it in taken) >= 1 - _ROUNDING


def count_slots_by_class(taken: Sequence[UsedSlot], size: int) -> dict[int, float]:
    """In slots of a host that has `size` of them, so that a job which takes more of the host counts for more."""
    slots: dict[int, float] = {}
    for it in taken:
        slots[it.class_id] = slots.get(it.class_id, 0) + it.host_share * size
    return slots


@dataclass(frozen=True)
class FairShares:
    """What the classes that compete for a host have had: seconds of a slot, divided by their weight."""

    used: Mapping[int, float]
    running: Mapping[int, float]
    """Since `at`."""
    at: float

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "FairShares":
        return cls(dict(stored.get("used", ())), dict(stored.get("running", ())), stored.get("at", 0))

    def to_json(self) -> dict[str, Any]:
        return {"used": list(self.used.items()), "running": list(self.running.items()), "at": self.at}

    def advance_to(self, now: float, contenders: Sequence[WaitingClass], running: Mapping[int, float]) -> "FairShares":
        """A class that had nothing waiting starts level with the others: idleness earns no credit."""
        used = {
            it.class_id: self.used[it.class_id] + self.running.get(it.class_id, 0) * (now - self.at) / it.weight
            for it in contenders
            if it.class_id in self.used
        }
        least = min(used.values(), default=0)
        most = MAX_DEBT_S / max(it.weight for it in contenders)
        return FairShares(
            {it.class_id: min(used.get(it.class_id, least) - least, most) for it in contenders}, running, now
        )


def rank(
    contenders: Sequence[WaitingClass],
    openings: Sequence[AvailableGroup],
    taken: Sequence[UsedSlot],
    shares: FairShares,
    size: int,
    claiming_group_id: int,
) -> list[tuple[int, int]]:
    """Class and group, best first. A class that is at its own limit, or that no group suits, is left out.

    First come the classes that hold fewer whole slots than their weight gives them, and otherwise whoever has had the
    least time. Under a ceiling or slow pacing a class may never get those slots, so its claim ends once it is ahead.
    A class whose turn it is, and whose job is too large for the room that is free, has that room kept for it: small
    jobs would otherwise take each piece as it came.
    """
    weights = sum(it.weight for it in contenders)
    slack = SLACK_S / max((it.weight for it in contenders), default=1)

    def order(it: WaitingClass) -> tuple[bool, float, float, datetime]:
        running, used = shares.running.get(it.class_id, 0), shares.used[it.class_id]
        one_more = size / max(allowed.carried for allowed in it.limits_by_release.values())
        is_owed = running + one_more <= size * it.weight / weights + _ROUNDING and used <= slack
        return not is_owed, running / it.weight if is_owed else 0, used, it.waiting_since

    of_class, of_release = Counter(it.class_id for it in taken), Counter((it.class_id, it.release_id) for it in taken)
    host_room = 1 + _ROUNDING - sum(it.host_share for it in taken)
    room = {it.group_id: 1 + _ROUNDING for it in openings}
    for slot in taken:
        room[slot.group_id] = room.get(slot.group_id, 0) - slot.group_share

    ranked = []
    for contender in sorted(contenders, key=order):
        class_id, allowances = contender.class_id, contender.limits_by_release
        if contender.is_at_ceiling or of_class[class_id] >= max(it.per_host for it in allowances.values()):
            continue
        suited = {
            it.group_id: allowances[it.release_id]
            for it in openings
            if it.can_run(contender) and of_release[class_id, it.release_id] < allowances[it.release_id].per_host
        }
        if not suited:
            continue
        if not (on_host := {group_id: it for group_id, it in suited.items() if 1 / it.carried <= host_room}):
            break
        if fitting := [group_id for group_id, it in on_host.items() if 1 / it.per_group <= room[group_id]]:
            ranked.append((class_id, claiming_group_id if claiming_group_id in fitting else fitting[0]))
        else:
            room[max(on_host, key=room.__getitem__)] = 0
    return ranked

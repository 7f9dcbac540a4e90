"""Weighted fair sharing: which class gets a host's next slot, and in which group. No database access."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from apps.fleet.limits import EffectiveLimit

_ROUNDING = 1e-9
MAX_DEBT_S = 30
"""The most slot time that a class can owe the others, so that one very long job does not starve its class."""
SLACK_S = 3
"""A class that has used up to this much more slot time than the others still counts as level with them."""


@dataclass(frozen=True)
class WaitingClass:
    """A class that may run on the host and has a job that could start."""

    class_id: int
    pool: str
    needs_sandbox: bool
    weight: int
    waiting_since: datetime
    limits_by_release: Mapping[int, EffectiveLimit]
    """The class's limit, by the id of each release that it may start on."""
    is_at_ceiling: bool = False
    """A class that is at a ceiling starts nothing, but keeps its record of used slot time."""
    ceiling: int | None = None


@dataclass(frozen=True)
class UsedSlot:
    """A slot that is in use, with the shares of its host and of its group that it takes."""

    class_id: int
    release_id: int
    group_id: int
    host_share: float
    group_share: float


@dataclass(frozen=True)
class AvailableGroup:
    """A group that is active, serving, and sending heartbeats."""

    group_id: int
    release_id: int
    pool: str
    sandboxed: bool

    def can_run(self, waiting: WaitingClass) -> bool:
        is_safe = self.sandboxed or not waiting.needs_sandbox
        return self.pool == waiting.pool and self.release_id in waiting.limits_by_release and is_safe


def is_full(used_slots: Sequence[UsedSlot]) -> bool:
    return sum(slot.host_share for slot in used_slots) >= 1 - _ROUNDING


def count_slots_by_class(used_slots: Sequence[UsedSlot], size: int) -> dict[int, float]:
    """Return each class's use in slots of a host that has `size` of them, so that a larger job counts for more."""
    slots: dict[int, float] = {}
    for slot in used_slots:
        slots[slot.class_id] = slots.get(slot.class_id, 0) + slot.host_share * size
    return slots


@dataclass(frozen=True)
class FairShares:
    """The slot time that each class competing for a host has used, in seconds divided by its weight."""

    used: Mapping[int, float]
    running: Mapping[int, float]
    """The slots that each class has held since the time `at`."""
    at: float

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "FairShares":
        return cls(dict(stored.get("used", ())), dict(stored.get("running", ())), stored.get("at", 0))

    def to_json(self) -> dict[str, Any]:
        return {"used": list(self.used.items()), "running": list(self.running.items()), "at": self.at}

    def advance_to(self, now: float, classes: Sequence[WaitingClass], running: Mapping[int, float]) -> "FairShares":
        """Add the slot time used since `at`. A class that was idle starts level with the others, with no credit."""
        weights = {waiting.class_id: waiting.weight for waiting in classes}
        used = {
            class_id: self.used[class_id] + self.running.get(class_id, 0) * (now - self.at) / weight
            for class_id, weight in weights.items()
            if class_id in self.used
        }
        least, max_debt = min(used.values(), default=0), MAX_DEBT_S / max(weights.values())
        debts = {class_id: min(used.get(class_id, least) - least, max_debt) for class_id in weights}
        return FairShares(debts, running, now)


def rank(
    classes: Sequence[WaitingClass],
    groups: Sequence[AvailableGroup],
    used_slots: Sequence[UsedSlot],
    shares: FairShares,
    size: int,
    claiming_group_id: int,
) -> list[tuple[int, int]]:
    """Return (class id, group id) pairs, best first. A class at its own limit, or with no suitable group, is left out.

    Classes that hold fewer whole slots than their weight entitles them to come first, then those that have used the
    least slot time. A ceiling or slow pacing may keep a class from ever filling its slots, so it loses that priority
    once it has used more time than the others.

    If the next class's job is too large for the free room, that room is kept for it. Otherwise small jobs would take
    each piece as it became free.
    """
    weights = sum(waiting.weight for waiting in classes)
    slack = SLACK_S / max((waiting.weight for waiting in classes), default=1)

    def order(waiting: WaitingClass) -> tuple[bool, float, float, datetime]:
        running, used = shares.running.get(waiting.class_id, 0), shares.used[waiting.class_id]
        one_more = size / max(limit.carried for limit in waiting.limits_by_release.values())
        is_owed = running + one_more <= size * waiting.weight / weights + _ROUNDING and used <= slack
        return not is_owed, running / waiting.weight if is_owed else 0, used, waiting.waiting_since

    jobs_by_class = Counter(slot.class_id for slot in used_slots)
    jobs_by_release = Counter((slot.class_id, slot.release_id) for slot in used_slots)
    host_room = 1 + _ROUNDING - sum(slot.host_share for slot in used_slots)
    room = {group.group_id: 1 + _ROUNDING for group in groups}
    for slot in used_slots:
        room[slot.group_id] = room.get(slot.group_id, 0) - slot.group_share

    ranked = []
    for waiting in sorted(classes, key=order):
        class_id, limits = waiting.class_id, waiting.limits_by_release
        if waiting.is_at_ceiling or jobs_by_class[class_id] >= max(limit.per_host for limit in limits.values()):
            continue
        suited = {
            group.group_id: limits[group.release_id]
            for group in groups
            if group.can_run(waiting)
            and jobs_by_release[class_id, group.release_id] < limits[group.release_id].per_host
        }
        if not suited:
            continue
        if not (on_host := {group_id: limit for group_id, limit in suited.items() if 1 / limit.carried <= host_room}):
            break
        if fitting := [group_id for group_id, limit in on_host.items() if 1 / limit.per_group <= room[group_id]]:
            ranked.append((class_id, claiming_group_id if claiming_group_id in fitting else fitting[0]))
        else:
            room[max(on_host, key=room.__getitem__)] = 0
    return ranked

"""Deciding which groups a host should open, replace and drain. No database access: the agent supplies the data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from django.conf import settings

from apps.core.units import MB
from apps.fleet.limits import EffectiveLimit

MAX_WARM_GROUPS = 4
"""The maximum number of pools that keep a browser open while they have no work."""
MIN_IDLE_GROUP_AGE_S = 60
"""A group that is not needed stays open until it is this old, so that each burst does not pay for a launch."""
TIME_SLICE_S = 10
"""When more pools have work than there are workers, a group gives up its worker after this long."""


class GroupKind(NamedTuple):
    """Groups of one kind are interchangeable."""

    release_id: int
    pool: str
    reservation_id: int | None = None


class ClassJobs(NamedTuple):
    """One class's jobs for one kind of group."""

    jobs: int
    limit: EffectiveLimit


class GroupPhase(Enum):
    STARTING = auto()
    SERVING = auto()
    RETIRING = auto()
    """Serving until its successor is ready."""
    PAUSED = auto()
    LEAVING = auto()


@dataclass(frozen=True)
class GroupLoad:
    id: int
    kind: GroupKind
    phase: GroupPhase
    busy: int
    age_s: float


@dataclass
class GroupPlan:
    open: list[GroupKind] = field(default_factory=list)
    """The groups to start."""
    drain: dict[int, str] = field(default_factory=dict)
    """The reason for draining, by group id. It is empty for a retiring group, which already has one."""


def count_groups_needed(demands: Sequence[ClassJobs]) -> int:
    """Return how many groups the jobs would fill, counting only as many jobs as the host can run at once."""
    jobs = [(min(count, limit.per_host, limit.ceiling or count), limit) for count, limit in demands]
    host_share = sum(count / limit.carried for count, limit in jobs)
    return math.ceil(round(sum(count / limit.per_group for count, limit in jobs) / max(1, host_share), 6))


def get_max_groups(provisional_limit: int, needed: int = 0) -> int:
    """Return enough groups for every provisional slot to have its own browser, plus the warm ones."""
    return max(provisional_limit, needed) + MAX_WARM_GROUPS


def get_retirement_reason(age_s: float, jobs: int, residual_bytes: int | None) -> str | None:
    """Return why a group should be replaced, or None. Browsers grow with use, whatever their pages do."""
    if jobs >= settings.GROUP_MAX_JOBS:
        return "job_count"
    if age_s >= settings.GROUP_MAX_AGE_S:
        return "age"
    # A browser that has run no job is already as small as its replacement would be.
    if jobs and residual_bytes is not None and residual_bytes >= settings.GROUP_MAX_RESIDUAL_MB * MB:
        return "residual_memory"
    return None


def plan_groups(
    needed: Mapping[GroupKind, int], groups: Sequence[GroupLoad], max_groups: int, *, may_launch: bool = True
) -> GroupPlan:
    """Decide which groups to open and which to drain.

    `needed` has every kind that the host may serve, longest wait first, with the number of groups that it needs.
    """
    staying = [group for group in groups if group.phase in (GroupPhase.STARTING, GroupPhase.SERVING)]
    retiring = [group for group in groups if group.phase == GroupPhase.RETIRING]
    serving = {kind: [group for group in staying if group.kind == kind] for kind in needed}
    # Single-job browsers get a warm spare first, since each of their jobs would otherwise wait for a launch.
    idle = sorted((kind for kind in needed if not needed[kind]), key=lambda kind: (kind.pool != "", not serving[kind]))
    wanted = {**needed, **dict.fromkeys(idle[:MAX_WARM_GROUPS], 1)}

    starving = [kind for kind in needed if needed[kind] and not serving[kind]]
    growing = [kind for kind in needed for _ in range(needed[kind] - max(1, len(serving[kind])))]
    warming = [kind for kind in idle[:MAX_WARM_GROUPS] if not serving[kind]]
    room = max(0, max_groups - len(groups)) if may_launch else 0
    result = GroupPlan([*starving, *growing, *warming][:room])

    for kind, kind_groups in serving.items():
        spare = [group for group in kind_groups if not group.busy and group.age_s >= MIN_IDLE_GROUP_AGE_S]
        result.drain |= {group.id: "idle" for group in spare[: max(0, len(kind_groups) - wanted[kind])]}
    for group in retiring:
        successors = serving.get(group.kind, [])
        if group.kind not in result.open and all(successor.phase == GroupPhase.SERVING for successor in successors):
            result.drain[group.id] = ""
    result.drain |= {group.id: "unused" for group in staying if group.kind not in needed}

    # If a kind has jobs but no group and there is no room for one, an idle group of another kind gives up its worker.
    leaving = len(result.drain) + sum(group.phase == GroupPhase.LEAVING and not group.busy for group in groups)
    movable = [
        group
        for group in staying
        if group.id not in result.drain and not group.busy and (not needed[group.kind] or group.age_s >= TIME_SLICE_S)
    ]
    movable.sort(key=lambda group: (needed[group.kind] > 0, -group.age_s))
    if may_launch:
        result.drain |= {group.id: "made_way" for group in movable[: max(0, len(starving) - room - leaving)]}
    return result

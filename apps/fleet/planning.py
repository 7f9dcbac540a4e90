"""Which groups a host should have. Pure: the agent takes the snapshot and acts on the answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from apps.fleet import limits

MOST_WARM = 4
"""Pools that keep a browser while they have no work."""
SURPLUS_AGE_S = 60
"""A group that is not needed stays until it is this old, so that bursts do not each pay for a launch."""
TURN_S = 10
"""When there are more pools with work than workers, a group makes way once it has had this long."""


class Standing(Enum):
    STARTING = auto()
    SERVING = auto()
    RETIRING = auto()
    """It serves until a successor does."""
    PAUSED = auto()
    LEAVING = auto()


@dataclass(frozen=True)
class GroupLoad:
    id: int
    pool: str
    standing: Standing
    busy: int
    age_s: float


@dataclass
class Plan:
    open: list[str] = field(default_factory=list)
    """A pool for each group to start."""
    drain: dict[int, str] = field(default_factory=dict)
    """Groups, with the reason; none for a retiring group, which has its own."""


def most_groups(host_limit: int) -> int:
    """Every slot can have a browser of its own, with warm ones beside them."""
    return host_limit + MOST_WARM


def plan(waiting: Mapping[str, int], groups: Sequence[GroupLoad], host_limit: int, *, may_launch: bool = True) -> Plan:
    """`waiting` has every pool that the host may serve, with its queued jobs, the longest wait first."""
    staying = [group for group in groups if group.standing in (Standing.STARTING, Standing.SERVING)]
    retiring = [group for group in groups if group.standing == Standing.RETIRING]
    serving = {pool: [group for group in staying if group.pool == pool] for pool in waiting}
    needed = {pool: _needed(pool, waiting[pool], [*staying, *retiring], host_limit) for pool in waiting}
    # Spares for browsers of one job first, since each of those jobs would otherwise pay for a launch.
    idle = sorted((pool for pool in waiting if not needed[pool]), key=lambda pool: (pool != "", not serving[pool]))
    wanted = needed | dict.fromkeys(idle[:MOST_WARM], 1)

    starving = [pool for pool in waiting if needed[pool] and not serving[pool]]
    growing = [pool for pool in waiting for _ in range(needed[pool] - max(1, len(serving[pool])))]
    warming = [pool for pool in idle[:MOST_WARM] if not serving[pool]]
    room = max(0, most_groups(host_limit) - len(groups)) if may_launch else 0
    result = Plan([*starving, *growing, *warming][:room], {it.id: "unused" for it in staying if it.pool not in waiting})

    for pool, its_groups in serving.items():
        spare = [group for group in its_groups if not group.busy and group.age_s >= SURPLUS_AGE_S]
        result.drain |= {group.id: "idle" for group in spare[: max(0, len(its_groups) - wanted[pool])]}
    for group in retiring:
        successors = serving.get(group.pool, [])
        if group.pool not in result.open and all(it.standing == Standing.SERVING for it in successors):
            result.drain[group.id] = ""

    leaving = len(result.drain) + sum(group.standing == Standing.LEAVING and not group.busy for group in groups)
    movable = [
        group
        for group in staying
        if group.id not in result.drain and not group.busy and (not needed[group.pool] or group.age_s >= TURN_S)
    ]
    movable.sort(key=lambda group: (needed[group.pool] > 0, -group.age_s))
    if may_launch:
        result.drain |= {group.id: "made_way" for group in movable[: max(0, len(starving) - room - leaving)]}
    return result


def _needed(pool: str, waiting: int, taking: Sequence[GroupLoad], host_limit: int) -> int:
    jobs = min(host_limit, waiting + sum(group.busy for group in taking if group.pool == pool))
    return math.ceil(jobs / limits.group_limit(host_limit, pool))

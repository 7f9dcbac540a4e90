"""Which concurrency to try next, and which to recommend. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from apps.capacity.evidence import Miss, Step

NEARLY_ALL = 0.93
"""Of the best throughput. A step that adds less than the rest of it has not made throughput grow."""
MOST = 512
_CLOSE_ENOUGH = 0.15
"""A gap between two steps that is not worth another step, as a share of the higher."""


class Stop(Enum):
    FAILED = auto()
    """The highest step says why."""
    MEMORY = auto()
    """One more job would have used up the margin."""
    ROUTE = auto()
    IDENTITIES = auto()
    MOST = auto()


@dataclass(frozen=True)
class Bounds:
    provisional: int
    margin_bytes: float
    route_jobs: float = math.inf
    route_rate: float = math.inf
    identities: float = math.inf


def passed(steps: Sequence[Step]) -> list[Step]:
    """Those within the objectives and the margin, and below any that was not. The lowest first."""
    wall = min((it.concurrency for it in steps if it.missed not in (None, Miss.NO_GROWTH)), default=math.inf)
    return sorted((it for it in steps if it.concurrency < wall), key=lambda it: it.concurrency)


def best_rate(steps: Sequence[Step], bounds: Bounds) -> float:
    return min(bounds.route_rate, max(it.jobs_per_s for it in passed(steps)))


def has_grown(step: Step, earlier: Sequence[Step]) -> bool:
    """Only a new highest step is asked this."""
    return all(it.jobs_per_s < step.jobs_per_s * NEARLY_ALL for it in passed(earlier))


def choice(steps: Sequence[Step], bounds: Bounds) -> Step | None:
    """The least concurrency that gives nearly all of the throughput."""
    good = passed(steps)
    return next((it for it in good if it.jobs_per_s >= NEARLY_ALL * best_rate(steps, bounds)), None)


def slot_bytes(steps: Sequence[Step]) -> float:
    """The most that a job has been seen to take, by either measure."""
    return max(
        max(
            it.usage.available_at_rest_bytes - it.usage.available_at_peak_bytes,
            it.usage.pss_at_peak_bytes - it.usage.pss_at_rest_bytes,
            1,
        )
        / it.concurrency
        for it in steps
    )


def fitting(step: Step, steps: Sequence[Step], bounds: Bounds, most_per_group: int) -> int:
    """The highest concurrency that should keep the margin, with the groups that it would add."""
    room, each = step.usage.available_at_peak_bytes - bounds.margin_bytes, slot_bytes(steps)
    group_bytes = step.usage.pss_at_rest_bytes / max(1, step.groups)

    def cost(concurrency: int) -> float:
        groups = math.ceil(concurrency / most_per_group) - math.ceil(step.concurrency / most_per_group)
        return (concurrency - step.concurrency) * each + groups * group_bytes

    return max((it for it in range(step.concurrency, MOST + 1) if cost(it) <= room), default=step.concurrency)


def climb(steps: Sequence[Step], bounds: Bounds, most_per_group: int) -> int | Stop:
    """The next step up, or why there is none."""
    if any(it.missed for it in steps):
        return Stop.FAILED
    top, *below = sorted(steps, key=lambda it: -it.concurrency)
    at = top.concurrency
    if top.jobs_per_s >= bounds.route_rate:
        return Stop.ROUTE
    walls = {
        Stop.IDENTITIES: bounds.identities,
        Stop.ROUTE: bounds.route_jobs,
        Stop.MOST: MOST,
        Stop.MEMORY: fitting(top, steps, bounds, most_per_group),
    }
    nearest = min(walls, key=walls.__getitem__)
    if walls[nearest] <= at:
        return nearest
    # Every job past the knee only waits, at the site's expense or the host's, so the steps shorten near it.
    is_bending = bool(below) and top.jobs_per_s / at < 0.8 * below[0].jobs_per_s / below[0].concurrency
    furthest = at * 1.5 if is_bending else max(at * 2, 0 if below else bounds.provisional)
    wanted = max(at * 4 / 3, min(furthest, 1.25 * at / max(top.usage.cpu, 0.01)))
    return int(min(math.ceil(wanted), walls[nearest]))


def refine(steps: Sequence[Step], bounds: Bounds) -> int | None:
    """A step between two others that could change the choice."""
    if (chosen := choice(steps, bounds)) is None:
        return None
    good = passed(steps)
    walls = [it.concurrency for it in steps if it.missed not in (None, Miss.NO_GROWTH)]
    # Throughput was still growing when something else failed: the best may lie just below that.
    if walls and chosen is good[-1] and chosen.jobs_per_s < bounds.route_rate:
        low, high = chosen.concurrency, min(walls)
        if high - low > max(1, high * _CLOSE_ENOUGH / 2):
            return (low + high) // 2
    if not (lower := [it for it in good if it.concurrency < chosen.concurrency]):
        return None
    below, high = lower[-1], chosen.concurrency
    # Throughput grows no faster than concurrency, so nothing under this can be enough.
    least = math.ceil(below.concurrency * NEARLY_ALL * best_rate(steps, bounds) / below.jobs_per_s)
    if least >= high or high - least + 1 <= high * _CLOSE_ENOUGH:
        return None
    return max(least, below.concurrency + max(1, (high - below.concurrency) // 4))

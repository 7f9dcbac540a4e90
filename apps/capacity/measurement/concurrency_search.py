"""Which concurrency to try next, and which to recommend. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from apps.capacity.evidence import Miss, Step

ENOUGH_THROUGHPUT = 0.94
"""Of the best throughput. A step that adds less than the rest of it has not made throughput grow."""
MAX_CONCURRENCY = 512
GROUP_PIDS = 100
"""About how many processes and threads a worker, its driver and its browser have."""
RENDERER_PIDS = 10
"""The least that a job adds. A step can show fewer, since contexts made ahead already have their renderers."""
_MIN_GAP = 0.12
"""A gap between two steps that is not worth another step, as a share of the higher."""


class StopReason(Enum):
    FAILED = auto()
    """The highest step says why."""
    MEMORY = auto()
    """One more job would have used up the margin."""
    PROCESSES = auto()
    """The same for the margin under `pids.max`."""
    ROUTE = auto()
    IDENTITIES = auto()
    MOST = auto()


@dataclass(frozen=True)
class SearchBounds:
    margin_bytes: float
    route_jobs: float = math.inf
    route_rate: float = math.inf
    identities: float = math.inf


def select_passing(steps: Sequence[Step]) -> list[Step]:
    """Those within the objectives and the margin, and below any that was not. The lowest first."""
    wall = min((it.concurrency for it in steps if it.missed not in (None, Miss.NO_GROWTH)), default=math.inf)
    return sorted((it for it in steps if it.concurrency < wall), key=lambda it: it.concurrency)


def get_best_rate(steps: Sequence[Step], bounds: SearchBounds) -> float:
    return min(bounds.route_rate, max(it.jobs_per_s for it in select_passing(steps)))


def add_step(step: Step, steps: list[Step]) -> None:
    """The highest step fails unless it adds throughput to the one below: more for a long stride, less for a short."""
    steps.append(step)
    if len(steps) > 1 and not any(it.missed for it in steps):
        gain, stride = _compute_last_rise(steps)
        if gain <= max(stride / 12, min(1 / ENOUGH_THROUGHPUT - 1, stride / 5)):
            select_passing(steps)[-1].missed = Miss.NO_GROWTH


def _compute_last_rise(steps: Sequence[Step]) -> tuple[float, float]:
    """By what shares the highest step exceeds the one below, in throughput and in concurrency."""
    below, top = select_passing(steps)[-2:]
    return top.jobs_per_s / below.jobs_per_s - 1, top.concurrency / below.concurrency - 1


def choose_step(steps: Sequence[Step], bounds: SearchBounds) -> Step:
    """The least concurrency that gives nearly all of the throughput, or else the most below the step that failed."""
    good = [it for it in select_passing(steps) if not it.missed]
    return next((it for it in good if _is_enough(it, steps, bounds)), good[-1])


def _is_enough(step: Step, steps: Sequence[Step], bounds: SearchBounds) -> bool:
    return step.jobs_per_s >= ENOUGH_THROUGHPUT * get_best_rate(steps, bounds)


def estimate_slot_bytes(steps: Sequence[Step]) -> float:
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


def max_concurrency_by_memory(step: Step, steps: Sequence[Step], bounds: SearchBounds, most_per_group: int) -> int:
    """The highest concurrency that should keep the margin, with the groups that it would add."""
    room, each = step.usage.available_at_peak_bytes - bounds.margin_bytes, estimate_slot_bytes(steps)
    group_bytes = step.usage.pss_at_rest_bytes / max(1, step.groups)

    def cost(concurrency: int) -> float:
        groups = math.ceil(concurrency / most_per_group) - math.ceil(step.concurrency / most_per_group)
        return (concurrency - step.concurrency) * each + groups * group_bytes

    return max(
        (it for it in range(step.concurrency, MAX_CONCURRENCY + 1) if cost(it) <= room), default=step.concurrency
    )


def max_concurrency_by_pids(step: Step, most_per_group: int) -> int:
    """Return the highest concurrency that should keep the margin under `pids.max`, counting added groups."""
    if not (pids := step.usage.pids):
        return MAX_CONCURRENCY
    room = pids.available_at_peak - pids.margin
    each = max(RENDERER_PIDS, (pids.available_at_rest - pids.available_at_peak) / step.concurrency)

    def cost(concurrency: int) -> float:
        groups = math.ceil(concurrency / most_per_group) - math.ceil(step.concurrency / most_per_group)
        return (concurrency - step.concurrency) * each + groups * GROUP_PIDS

    return max(
        (at for at in range(step.concurrency, MAX_CONCURRENCY + 1) if cost(at) <= room), default=step.concurrency
    )


def is_levelling_off(steps: Sequence[Step]) -> bool:
    """At the highest step, each job adds less throughput than it did at the one before."""
    top, *below = sorted(steps, key=lambda it: -it.concurrency)
    return any(top.jobs_per_s / top.concurrency < 0.9 * it.jobs_per_s / it.concurrency for it in below[:1])


def estimate_job_s(steps: Sequence[Step], at: int) -> float:
    """As at the nearest step below, unless throughput is not going to grow with the slots."""
    good = select_passing(steps)
    nearest_s = [it for it in good if it.concurrency <= at][-1].mean_s()
    is_capped = is_levelling_off(good) or at < good[-1].concurrency
    return max(nearest_s, at / max(it.jobs_per_s for it in good) if is_capped else 0)


def next_higher_concurrency(steps: Sequence[Step], bounds: SearchBounds, most_per_group: int) -> int | StopReason:
    """The next step of the rise, or why there is none."""
    if any(it.missed for it in steps):
        return StopReason.FAILED
    top = max(steps, key=lambda it: it.concurrency)
    at = top.concurrency
    if top.jobs_per_s >= ENOUGH_THROUGHPUT * bounds.route_rate:
        return StopReason.ROUTE
    # A long stride that fell well short has passed the knee. A step inside it may show that nothing higher is needed.
    gain, stride = _compute_last_rise(steps) if len(steps) > 1 else (0, 0)
    if stride >= 0.8 and gain < 0.65 * stride and (inside := next_intermediate_concurrency(steps, bounds)):
        return inside
    walls = {
        StopReason.IDENTITIES: bounds.identities,
        StopReason.ROUTE: bounds.route_jobs,
        StopReason.MOST: MAX_CONCURRENCY,
        StopReason.MEMORY: max_concurrency_by_memory(top, steps, bounds, most_per_group),
        StopReason.PROCESSES: max_concurrency_by_pids(top, most_per_group),
    }
    nearest = min(walls, key=walls.__getitem__)
    if walls[nearest] <= at or (
        nearest in (StopReason.MEMORY, StopReason.PROCESSES) and walls[nearest] * ENOUGH_THROUGHPUT < at
    ):
        return nearest
    # Every job past the knee only waits, at the site's expense or the host's, so the steps shorten near it.
    furthest = at * 1.5 if is_levelling_off(steps) else max(4, at * 3)
    wanted = max(at * 4 / 3, min(furthest, 1.1 * at / max(top.usage.cpu - top.usage.cpu_of_others, 0.01)))
    return int(min(math.ceil(wanted), walls[nearest]))


def _min_concurrency_for_enough(below: Step, steps: Sequence[Step], bounds: SearchBounds) -> int:
    """Throughput grows no faster than concurrency, so nothing under this can give nearly all of it."""
    return math.ceil(below.concurrency * ENOUGH_THROUGHPUT * get_best_rate(steps, bounds) / below.jobs_per_s)


def has_converged(steps: Sequence[Step], bounds: SearchBounds, *, is_ceiling: bool) -> bool:
    """Whether the choice would be nearly the same however many more steps were run.

    A limit somewhat past the knee costs a host a little latency. A ceiling past it overloads someone's site.
    """
    chosen, good = choose_step(steps, bounds), select_passing(steps)
    wall = min((it.concurrency for it in steps if it not in good), default=0)
    lower = [it for it in good if it.concurrency < chosen.concurrency]
    least = _min_concurrency_for_enough(lower[-1], steps, bounds) if lower else chosen.concurrency
    is_short = chosen.jobs_per_s < 0.9 * get_best_rate(steps, bounds) or (
        chosen is good[-1] and wall > 1.5 * chosen.concurrency + 1
    )
    return not is_short and chosen.concurrency <= max(least + 1, (1.25 if is_ceiling else 1.6) * least)


def next_intermediate_concurrency(steps: Sequence[Step], bounds: SearchBounds) -> int | None:
    """A step between two others that could change the choice."""
    good = select_passing(steps)
    enough = next(it for it in good if _is_enough(it, steps, bounds))
    walls = [it.concurrency for it in steps if it.missed not in (None, Miss.NO_GROWTH)]
    # Throughput was still growing when something else failed: the best may lie just below that.
    if walls and enough is good[-1] and enough.jobs_per_s < ENOUGH_THROUGHPUT * bounds.route_rate:
        low, high = enough.concurrency, min(walls)
        if high - low > max(1, high * _MIN_GAP / 2):
            return (low + high) // 2
    # Past a full CPU, throughput can fall again. A step at which jobs had not yet slowed may then be short of the top.
    above = next((it for it in good if it.concurrency > enough.concurrency), None)
    if above and above.missed and above.usage.cpu > 0.95 and enough.mean_s() < 1.1 * good[0].mean_s():
        higher = math.ceil(enough.concurrency * (1 + _MIN_GAP))
        if higher < above.concurrency:
            return higher
    if not (lower := [it for it in good if it.concurrency < enough.concurrency]):
        return None
    below, high = lower[-1], enough.concurrency
    least = _min_concurrency_for_enough(below, steps, bounds)
    if least >= high or (high - least + 1 <= high * _MIN_GAP and not enough.missed):
        return None
    return max(least, below.concurrency + max(1, (high - below.concurrency) // 4))

"""Decide which concurrency to try next, and which to recommend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from apps.capacity.evidence import Miss, Step

ENOUGH_THROUGHPUT = 0.94
"""The share of the best throughput that the recommended step must reach. A smaller gain does not count as growth."""
MAX_CONCURRENCY = 512
GROUP_PIDS = 100
"""About how many processes and threads a worker, its driver and its browser have."""
RENDERER_PIDS = 10
"""The fewest processes and threads that a job adds. A step can show fewer, as pooled contexts have renderers."""
_MIN_GAP = 0.12
"""A gap between two steps below this share of the higher one is not worth another step."""


class StopReason(Enum):
    FAILED = auto()
    """A step failed. Its `missed` says why."""
    MEMORY = auto()
    """One more job would use up the memory margin."""
    PROCESSES = auto()
    """One more job would use up the margin under `pids.max`."""
    ROUTE = auto()
    IDENTITIES = auto()
    MAX_CONCURRENCY = auto()


@dataclass(frozen=True)
class SearchBounds:
    margin_bytes: float
    route_jobs: float = math.inf
    route_rate: float = math.inf
    identities: float = math.inf


def _list_failures(steps: Sequence[Step]) -> list[int]:
    """Return the concurrencies that missed an objective or a margin."""
    return [step.concurrency for step in steps if step.missed not in (None, Miss.NO_GROWTH)]


def select_passing(steps: Sequence[Step]) -> list[Step]:
    """Return the steps below the lowest failure, in ascending order."""
    lowest_failure = min(_list_failures(steps), default=math.inf)
    return sorted((step for step in steps if step.concurrency < lowest_failure), key=lambda step: step.concurrency)


def get_best_rate(steps: Sequence[Step], bounds: SearchBounds) -> float:
    return min(bounds.route_rate, max(step.jobs_per_s for step in select_passing(steps)))


def add_step(step: Step, steps: list[Step]) -> None:
    """Append the step, and mark the highest as failed if it gained too little for its increase in concurrency."""
    steps.append(step)
    if len(steps) > 1 and not any(other.missed for other in steps):
        gain, stride = _compute_last_rise(steps)
        if gain <= max(stride / 12, min(1 / ENOUGH_THROUGHPUT - 1, stride / 5)):
            select_passing(steps)[-1].missed = Miss.NO_GROWTH


def _compute_last_rise(steps: Sequence[Step]) -> tuple[float, float]:
    """Return the relative gains in throughput and in concurrency of the highest step over the one below."""
    below, top = select_passing(steps)[-2:]
    return top.jobs_per_s / below.jobs_per_s - 1, top.concurrency / below.concurrency - 1


def choose_step(steps: Sequence[Step], bounds: SearchBounds) -> Step:
    """Return the lowest step with nearly the best throughput, or else the highest that did not fail."""
    good = [step for step in select_passing(steps) if not step.missed]
    return next((step for step in good if _is_enough(step, steps, bounds)), good[-1])


def _is_enough(step: Step, steps: Sequence[Step], bounds: SearchBounds) -> bool:
    return step.jobs_per_s >= ENOUGH_THROUGHPUT * get_best_rate(steps, bounds)


def estimate_slot_bytes(steps: Sequence[Step]) -> float:
    """Return the most memory per job in any step, by either available memory or PSS."""
    return max(
        max(
            step.usage.available_at_rest_bytes - step.usage.available_at_peak_bytes,
            step.usage.pss_at_peak_bytes - step.usage.pss_at_rest_bytes,
            1,
        )
        / step.concurrency
        for step in steps
    )


def _max_concurrency_within(room: float, step: Step, per_job: float, per_group: float, group_size: int) -> int:
    """Return the highest concurrency whose added jobs and groups, at the given costs, fit in `room`."""

    def fits(concurrency: int) -> bool:
        groups = math.ceil(concurrency / group_size) - math.ceil(step.concurrency / group_size)
        return (concurrency - step.concurrency) * per_job + groups * per_group <= room

    return max(filter(fits, range(step.concurrency, MAX_CONCURRENCY + 1)), default=step.concurrency)


def max_concurrency_by_memory(step: Step, steps: Sequence[Step], bounds: SearchBounds, max_per_group: int) -> int:
    """Return the highest concurrency that should keep the memory margin."""
    room = step.usage.available_at_peak_bytes - bounds.margin_bytes
    group_bytes = step.usage.pss_at_rest_bytes / max(1, step.groups)
    return _max_concurrency_within(room, step, estimate_slot_bytes(steps), group_bytes, max_per_group)


def max_concurrency_by_pids(step: Step, max_per_group: int) -> int:
    """Return the highest concurrency that should keep the margin under `pids.max`."""
    if not (pids := step.usage.pids):
        return MAX_CONCURRENCY
    per_job = max(RENDERER_PIDS, (pids.available_at_rest - pids.available_at_peak) / step.concurrency)
    return _max_concurrency_within(pids.available_at_peak - pids.margin, step, per_job, GROUP_PIDS, max_per_group)


def is_levelling_off(steps: Sequence[Step]) -> bool:
    """Return true if throughput per slot is clearly lower at the highest step than at the one before."""
    top, *below = sorted(steps, key=lambda step: -step.concurrency)
    return any(top.jobs_per_s / top.concurrency < 0.9 * step.jobs_per_s / step.concurrency for step in below[:1])


def estimate_job_s(steps: Sequence[Step], concurrency: int) -> float:
    """Estimate a job's duration at a concurrency: as in the nearest lower step, or longer if throughput is capped."""
    good = select_passing(steps)
    nearest_s = [step for step in good if step.concurrency <= concurrency][-1].mean_s()
    is_capped = is_levelling_off(good) or concurrency < good[-1].concurrency
    return max(nearest_s, concurrency / max(step.jobs_per_s for step in good) if is_capped else 0)


def next_higher_concurrency(steps: Sequence[Step], bounds: SearchBounds, max_per_group: int) -> int | StopReason:
    """Return the next concurrency to try on the way up, or the reason to stop."""
    if any(step.missed for step in steps):
        return StopReason.FAILED
    top = max(steps, key=lambda step: step.concurrency)
    concurrency = top.concurrency
    if top.jobs_per_s >= ENOUGH_THROUGHPUT * bounds.route_rate:
        return StopReason.ROUTE
    # A large increase that gained little has passed the saturation point. A step in between may end the search.
    gain, stride = _compute_last_rise(steps) if len(steps) > 1 else (0, 0)
    if stride >= 0.8 and gain < 0.65 * stride and (inside := next_intermediate_concurrency(steps, bounds)):
        return inside
    caps = {
        StopReason.IDENTITIES: bounds.identities,
        StopReason.ROUTE: bounds.route_jobs,
        StopReason.MAX_CONCURRENCY: MAX_CONCURRENCY,
        StopReason.MEMORY: max_concurrency_by_memory(top, steps, bounds, max_per_group),
        StopReason.PROCESSES: max_concurrency_by_pids(top, max_per_group),
    }
    nearest = min(caps, key=caps.__getitem__)
    is_estimate = nearest in (StopReason.MEMORY, StopReason.PROCESSES)
    if caps[nearest] <= concurrency or (is_estimate and caps[nearest] * ENOUGH_THROUGHPUT < concurrency):
        return nearest
    # Past saturation, added jobs only wait and burden the site or the host, so take smaller steps near it.
    furthest = concurrency * 1.5 if is_levelling_off(steps) else max(4, concurrency * 3)
    by_cpu = 1.1 * concurrency / max(top.usage.cpu - top.usage.cpu_of_others, 0.01)
    wanted = max(concurrency * 4 / 3, min(furthest, by_cpu))
    return int(min(math.ceil(wanted), caps[nearest]))


def _min_concurrency_for_enough(below: Step, steps: Sequence[Step], bounds: SearchBounds) -> int:
    """Return the lowest concurrency that could give enough throughput, which grows at most linearly."""
    return math.ceil(below.concurrency * ENOUGH_THROUGHPUT * get_best_rate(steps, bounds) / below.jobs_per_s)


def has_converged(steps: Sequence[Step], bounds: SearchBounds, *, is_ceiling: bool) -> bool:
    """Return true if more steps would hardly change the choice.

    A fleet-wide ceiling must be more exact than a host's limit: too high a limit adds a little latency, but too high a
    ceiling overloads someone's site.
    """
    chosen, good = choose_step(steps, bounds), select_passing(steps)
    lowest_failure = min((step.concurrency for step in steps if step not in good), default=0)
    lower = [step for step in good if step.concurrency < chosen.concurrency]
    least = _min_concurrency_for_enough(lower[-1], steps, bounds) if lower else chosen.concurrency
    has_wide_gap = chosen is good[-1] and lowest_failure > 1.5 * chosen.concurrency + 1
    is_short = has_wide_gap or chosen.jobs_per_s < 0.9 * get_best_rate(steps, bounds)
    return not is_short and chosen.concurrency <= max(least + 1, (1.25 if is_ceiling else 1.6) * least)


def next_intermediate_concurrency(steps: Sequence[Step], bounds: SearchBounds) -> int | None:
    """Return a concurrency between two steps that could change the choice, or None if there is none."""
    good = select_passing(steps)
    enough = next(step for step in good if _is_enough(step, steps, bounds))
    failures = _list_failures(steps)
    # Throughput was still growing when a step failed for another reason, so the best may be just below that.
    if failures and enough is good[-1] and enough.jobs_per_s < ENOUGH_THROUGHPUT * bounds.route_rate:
        low, high = enough.concurrency, min(failures)
        if high - low > max(1, high * _MIN_GAP / 2):
            return (low + high) // 2
    # Throughput can fall once the CPU is saturated, so a step whose jobs had not yet slowed may be below the best.
    above = next((step for step in good if step.concurrency > enough.concurrency), None)
    if above and above.missed and above.usage.cpu > 0.95 and enough.mean_s() < 1.1 * good[0].mean_s():
        higher = math.ceil(enough.concurrency * (1 + _MIN_GAP))
        if higher < above.concurrency:
            return higher
    if not (lower := [step for step in good if step.concurrency < enough.concurrency]):
        return None
    below, high = lower[-1], enough.concurrency
    least = _min_concurrency_for_enough(below, steps, bounds)
    if least >= high or (high - least + 1 <= high * _MIN_GAP and not enough.missed):
        return None
    return max(least, below.concurrency + max(1, (high - below.concurrency) // 4))

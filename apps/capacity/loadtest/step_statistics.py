"""From trial jobs to the figures of a step. Pure."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from uuid import UUID

from apps.capacity.evidence import Distribution, Miss, Objectives, Step, Usage
from apps.fleet.limits import EffectiveLimit


@dataclass
class TrialRun:
    """One trial job. Times are seconds on the database's clock."""

    id: UUID
    class_id: int
    due: float
    identity_id: int | None = None
    cut: str = ""
    """How it is to be stopped on purpose: `cancelled` or `timeout`."""
    started: float | None = None
    finished: float | None = None
    state: str = "queued"
    error_kind: str = ""
    error_code: str = ""
    timings_ms: Mapping[str, float] = field(default_factory=dict)
    traffic: Mapping[str, float] = field(default_factory=dict)

    @property
    def held_s(self) -> float:
        assert self.started is not None and self.finished is not None
        return self.finished - self.started

    @property
    def has_run(self) -> bool:
        return self.started is not None and self.finished is not None

    @property
    def succeeded(self) -> bool:
        return self.state == "succeeded"


def percentile(values: Sequence[float], share: float) -> float:
    """By nearest rank, so it is always a value that was seen."""
    return sorted(values)[max(0, math.ceil(share * len(values)) - 1)]


def compute_distribution(values_ms: Sequence[float]) -> Distribution:
    ranks = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}
    figures = {name: round(percentile(values_ms, share), 1) for name, share in ranks.items()}
    return Distribution(mean=round(statistics.fmean(values_ms), 1), **figures)


def select_observed(runs: Sequence[TrialRun], since: float, until: float) -> list[TrialRun]:
    """Those that ended by themselves in the period, in order. Choosing by the start would favour the short ones."""
    ended = (it for it in runs if it.has_run and not it.cut and it.state != "cancelled")
    return sorted((it for it in ended if since < (it.finished or 0) <= until), key=lambda it: it.finished or 0)


def compute_busy_slots(runs: Sequence[TrialRun], since: float, until: float) -> float:
    spans = (min(it.finished or until, until) - max(it.started, since) for it in runs if it.started is not None)
    return sum(max(0, span) for span in spans) / (until - since) if until > since else 0


def compute_spread(sample: Sequence[TrialRun]) -> float:
    if (half := len(sample) // 2) == 0:
        return 1
    first, second = (statistics.fmean(it.held_s for it in part) for part in (sample[:half], sample[half:]))
    return abs(first - second) / ((first + second) / 2)


def _compute_phase_times(sample: Sequence[TrialRun]) -> dict[str, Distribution]:
    values = defaultdict(list)
    for run in sample:
        outside = {"outside": run.traffic.get("waited_ms", 0), "connect": run.traffic.get("connect_ms", 0)}
        for phase, ms in {**run.timings_ms, "total": run.held_s * 1000, **outside}.items():
            values[phase].append(ms)
    return {phase: compute_distribution(ms) for phase, ms in values.items()}


def build_step(
    runs: Sequence[TrialRun], since: float, until: float, allowed: EffectiveLimit, groups: int, usage: Usage
) -> Step:
    sample = select_observed(runs, since, until)
    failed = [it for it in sample if not it.succeeded]
    others = select_observed(runs, 0, since) + select_observed(runs, until, math.inf)
    completed, slots = len(sample) - len(failed), compute_busy_slots(runs, since, until)
    return Step(
        concurrency=allowed.per_host,
        per_group=allowed.per_group,
        groups=groups,
        seconds=round(until - since, 2),
        busy=round(slots, 2),
        completed=completed,
        # By Little's law. Counting ends would jump by a whole wave of jobs as the period's edge passed it.
        jobs_per_s=round(slots * completed / sum(it.held_s for it in sample), 3) if completed else 0,
        failures=Counter(it.error_kind for it in failed),
        error_codes=Counter(it.error_code for it in failed),
        unobserved_jobs=len(others),
        unobserved_failures=sum(not it.succeeded for it in others),
        phases_ms=_compute_phase_times(sample),
        usage=usage,
        spread=round(compute_spread(sample), 3),
    )


def wilson_lower_bound(hits: int, total: int, deviations: float) -> float:
    """Wilson's lower bound on the share of which `hits` in `total` are a sample."""
    if not total:
        return 0
    share, weight = hits / total, deviations**2 / total
    reach = deviations * math.sqrt(share * (1 - share) / total + weight / (4 * total))
    return (share + weight / 2 - reach) / (1 + weight)


def find_missed_objective(it: Step, objectives: Objectives) -> Miss | None:
    failed = sum(it.failures.values())
    # A step is a small sample, in which a job that keeps its objective still has a failure or two.
    if not it.completed or (
        failed > 1 and wilson_lower_bound(failed, it.completed + failed, 1) > 1 - objectives.success_rate
    ):
        return Miss.SUCCESS_RATE
    latency = it.phases_ms.get("response") or it.phases_ms["total"]
    return Miss.P95 if objectives.p95_s and latency.p95 > objectives.p95_s * 1000 else None

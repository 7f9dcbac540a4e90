"""Compute a step's statistics from its trial jobs, and check them against the objectives."""

import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from uuid import UUID

from apps.capacity.evidence import Distribution, Miss, Objectives, Step, Usage
from apps.capacity.loadtest.aborts import Inconclusive
from apps.fleet.limits import EffectiveLimit


@dataclass
class TrialRun:
    """One trial job. Times are seconds on the database's clock."""

    id: UUID
    due: float
    identity_id: int | None = None
    stop_reason: str = ""
    """How the job is to be stopped on purpose: `cancelled`, `timeout`, or empty if it is not."""
    settles_alone: bool = True
    started: float | None = None
    finished: float | None = None
    state: str = "queued"
    error_kind: str = ""
    error_code: str = ""
    failed_to_settle: bool = False
    """The job itself succeeded, but counts as failed because its page had not settled."""
    is_warm: bool = False
    """Its context had served an earlier job."""
    is_excluded: bool = False
    """It is left out of the statistics. See `exclude_cold_starts_after_stops`."""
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
        return self.state == "succeeded" and not self.failed_to_settle


def percentile(values: Sequence[float], share: float) -> float:
    """Return the nearest-rank percentile, which is always one of the values."""
    return sorted(values)[max(0, math.ceil(share * len(values)) - 1)]


def compute_distribution(values_ms: Sequence[float]) -> Distribution:
    ranks = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}
    figures = {name: round(percentile(values_ms, share), 1) for name, share in ranks.items()}
    return Distribution(mean=round(statistics.fmean(values_ms), 1), **figures)


def select_observed(runs: Sequence[TrialRun], since: float, until: float) -> list[TrialRun]:
    """Return the runs that finished in the period without being stopped, in order of finishing."""
    counted = (run for run in runs if not run.stop_reason and not run.is_excluded)
    ended = (run for run in counted if run.has_run and run.state != "cancelled")
    # Selecting by start time would favour short jobs.
    return sorted((run for run in ended if since < (run.finished or 0) <= until), key=lambda run: run.finished or 0)


def exclude_cold_starts_after_stops(runs: Sequence[TrialRun], since: float, until: float) -> None:
    """Exclude one cold job for each job that was stopped on purpose, since that discarded a warm context.

    Nothing is excluded unless warm jobs were observed, and a cold job that failed always counts.
    """
    if not any(run.is_warm for run in select_observed(runs, since, until)):
        return
    stops = deque(sorted(run.started for run in runs if run.stop_reason and run.started and not run.succeeded))
    for run in sorted((run for run in runs if run.has_run and not run.is_warm), key=lambda run: run.started or 0):
        if stops and stops[0] < (run.started or 0):
            stops.popleft()
            run.is_excluded = run.succeeded


def compute_busy_slots(runs: Sequence[TrialRun], since: float, until: float) -> float:
    spans = (min(run.finished or until, until) - max(run.started, since) for run in runs if run.started is not None)
    return sum(max(0, span) for span in spans) / (until - since) if until > since else 0


def compute_spread(sample: Sequence[TrialRun]) -> float:
    """Return the relative difference in mean job time between the first and the second half of the sample."""
    if (half := len(sample) // 2) == 0:
        return 1
    first, second = (statistics.fmean(run.held_s for run in part) for part in (sample[:half], sample[half:]))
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
    failed = [run for run in sample if not run.succeeded]
    others = select_observed(runs, 0, since) + select_observed(runs, until, math.inf)
    completed, slots = len(sample) - len(failed), compute_busy_slots(runs, since, until)
    return Step(
        concurrency=allowed.per_host,
        per_group=allowed.per_group,
        groups=groups,
        seconds=round(until - since, 2),
        busy=round(slots, 2),
        completed=completed,
        # Little's law. A count of finished jobs would jump whenever the period's edge crossed a wave of jobs.
        jobs_per_s=round(slots * completed / sum(run.held_s for run in sample), 3) if completed else 0,
        failures=Counter(run.error_kind for run in failed),
        error_codes=Counter(run.error_code for run in failed),
        warm_jobs=sum(run.is_warm for run in sample),
        unobserved_jobs=len(others),
        unobserved_failures=sum(not run.succeeded for run in others),
        phases_ms=_compute_phase_times(sample),
        usage=usage,
        spread=round(compute_spread(sample), 3),
    )


def wilson_lower_bound(hits: int, total: int, deviations: float) -> float:
    """Return the lower bound of the Wilson score interval for `hits` out of `total`."""
    if not total:
        return 0
    share, weight = hits / total, deviations**2 / total
    reach = deviations * math.sqrt(share * (1 - share) / total + weight / (4 * total))
    return (share + weight / 2 - reach) / (1 + weight)


def find_missed_objective(step: Step, objectives: Objectives) -> Miss | None:
    failed = sum(step.failures.values())
    # A step is a small sample, so one or two failures do not show that the objective is missed.
    is_failing = failed > 1 and wilson_lower_bound(failed, step.completed + failed, 1) > 1 - objectives.success_rate
    if not step.completed or is_failing:
        return Miss.SUCCESS_RATE
    latency = step.phases_ms.get("response") or step.phases_ms["total"]
    return Miss.P95 if objectives.p95_s and latency.p95 > objectives.p95_s * 1000 else None


def is_marginal(step: Step, objectives: Objectives) -> bool:
    """Return true if the step missed an objective by only a few jobs, as after a brief problem at the site."""
    if step.missed == Miss.P95:
        return step.phases_ms["total"].p50 < 800 * (objectives.p95_s or 0)
    return step.missed == Miss.SUCCESS_RATE and sum(step.failures.values()) < max(4, step.completed / 4)


def require_no_policy_failures(step: Step) -> Step:
    if step.failures.get("policy"):
        codes = ", ".join(sorted(step.error_codes))
        raise Inconclusive(f"At {step.concurrency} at once, jobs failed for reasons other than load: {codes}.")
    return step

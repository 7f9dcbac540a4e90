"""Whether a canary's live jobs are past its rollback threshold. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from apps.capacity.loadtest.step_statistics import percentile, wilson_lower_bound
from apps.rollouts.evidence import LiveFigures, Traffic

MIN_JOBS_FOR_P95 = 10
_DEVIATIONS = 3
"""It is looked at every few seconds for hours, so each look must be hard to pass by chance."""
_MAX_BASELINE_UNCERTAINTY = 0.25
"""Or a baseline of very few jobs would excuse a candidate that fails them all."""
_SLOWDOWN_SLACK_S = 0.05


@dataclass(frozen=True)
class Threshold:
    failure_rise: float = 0.05
    """How much larger a share of its jobs may fail."""
    slowdown: float = 0.5
    """How much longer its p95 may be, as a share."""


class LiveAttempt(NamedTuple):
    """One attempt at a live job."""

    seconds: float
    failed: bool


def _summarise(tries: Sequence[LiveAttempt]) -> Traffic:
    times = [it.seconds for it in tries if not it.failed]
    p50_s, p95_s = (round(percentile(times, share), 3) if times else None for share in (0.5, 0.95))
    return Traffic(jobs=len(tries), failed=len(tries) - len(times), p50_s=p50_s, p95_s=p95_s)


def _get_rate_upper_bound(hits: int, total: int) -> float:
    """The baseline's share is a sample too, and what a site does to both must not read as the candidate's fault."""
    return min(1 - wilson_lower_bound(total - hits, total, 2), hits / max(1, total) + _MAX_BASELINE_UNCERTAINTY)


def evaluate(baseline: Sequence[LiveAttempt], candidate: Sequence[LiveAttempt], threshold: Threshold) -> LiveFigures:
    before, after = _summarise(baseline), _summarise(candidate)
    failing = before.failed / max(1, before.jobs) + threshold.failure_rise
    done = [it.seconds for it in candidate if not it.failed]
    slow, slow_s = 0, 0.0
    if before.p95_s is not None and before.jobs - before.failed >= MIN_JOBS_FOR_P95:
        slow_s = before.p95_s * (1 + threshold.slowdown) + _SLOWDOWN_SLACK_S
        slow = sum(seconds > slow_s for seconds in done)
    could_fail = _get_rate_upper_bound(before.failed, before.jobs) + threshold.failure_rise
    could_be_slow = _get_rate_upper_bound(
        sum(it.seconds > slow_s for it in baseline if not it.failed), before.jobs - before.failed
    )
    crossed = None
    if after.failed > 1 and wilson_lower_bound(after.failed, after.jobs, _DEVIATIONS) > could_fail:
        crossed = f"{after.failed} of its {after.jobs} jobs failed, against {before.failed} of {before.jobs}."
    elif slow >= 5 and wilson_lower_bound(slow, len(done), _DEVIATIONS) > max(0.05, could_be_slow):
        crossed = f"{slow} of its {len(done)} jobs took over {slow_s:.2f} s, against a p95 of {before.p95_s:.2f} s."
    is_within = after.failed <= failing * after.jobs and slow <= 0.05 * len(done)
    return LiveFigures(baseline=before, candidate=after, slow=slow, crossed=crossed, is_within=is_within)

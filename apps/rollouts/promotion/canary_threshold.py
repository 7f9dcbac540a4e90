"""Decide whether a canary's live jobs have crossed its rollback threshold. No database access."""

from collections.abc import Sequence
from typing import NamedTuple

from apps.capacity.loadtest.step_statistics import percentile, wilson_lower_bound
from apps.rollouts.evidence import LiveFigures, Traffic
from apps.rollouts.models import Threshold

MIN_JOBS_FOR_P95 = 10
_DEVIATIONS = 3
"""The threshold is checked every few seconds for hours, so one check must rarely trigger by chance."""
_MAX_BASELINE_UNCERTAINTY = 0.25
"""Without this cap, a baseline of very few jobs would excuse a candidate whose jobs all fail."""
_SLOWDOWN_SLACK_S = 0.05


class LiveAttempt(NamedTuple):
    seconds: float
    failed: bool
    unsettled: bool = False
    """It succeeded with the warning `not_settled`."""


def _summarise(attempts: Sequence[LiveAttempt]) -> Traffic:
    times = [attempt.seconds for attempt in attempts if not attempt.failed]
    p50_s, p95_s = (round(percentile(times, share), 3) if times else None for share in (0.5, 0.95))
    failed, unsettled = len(attempts) - len(times), sum(attempt.unsettled for attempt in attempts)
    return Traffic(jobs=len(attempts), failed=failed, unsettled=unsettled, p50_s=p50_s, p95_s=p95_s)


def _get_rate_upper_bound(hits: int, total: int) -> float:
    """Return an upper bound of the baseline's true rate, so that a site's errors are not blamed on the candidate."""
    return min(1 - wilson_lower_bound(total - hits, total, 2), hits / max(1, total) + _MAX_BASELINE_UNCERTAINTY)


def evaluate(baseline: Sequence[LiveAttempt], candidate: Sequence[LiveAttempt], threshold: Threshold) -> LiveFigures:
    before, after = _summarise(baseline), _summarise(candidate)
    tolerated_failure_rate = before.failed / max(1, before.jobs) + threshold.failure_rise
    times = [attempt.seconds for attempt in candidate if not attempt.failed]
    slow, slow_s = 0, 0.0
    if before.p95_s is not None and before.jobs - before.failed >= MIN_JOBS_FOR_P95:
        slow_s = before.p95_s * (1 + threshold.slowdown) + _SLOWDOWN_SLACK_S
        slow = sum(seconds > slow_s for seconds in times)
    could_fail = _get_rate_upper_bound(before.failed, before.jobs) + threshold.failure_rise
    # Counted apart from failures, or pages that settle on neither release would hide the candidate's failures.
    could_be_unsettled = _get_rate_upper_bound(before.unsettled, before.jobs) + threshold.failure_rise
    tolerated_unsettled_rate = before.unsettled / max(1, before.jobs) + threshold.failure_rise
    slow_before = sum(attempt.seconds > slow_s for attempt in baseline if not attempt.failed)
    could_be_slow = _get_rate_upper_bound(slow_before, before.jobs - before.failed)
    # Crossed means that the candidate's lower confidence bound exceeds the baseline's upper one.
    crossed = None
    if after.failed > 1 and wilson_lower_bound(after.failed, after.jobs, _DEVIATIONS) > could_fail:
        crossed = f"{after.failed} of its {after.jobs} jobs failed, against {before.failed} of {before.jobs}."
    elif after.unsettled > 1 and wilson_lower_bound(after.unsettled, after.jobs, _DEVIATIONS) > could_be_unsettled:
        crossed = (
            f"{after.unsettled} of its {after.jobs} jobs ended before the page had settled, "
            f"against {before.unsettled} of {before.jobs}."
        )
    elif slow >= 5 and wilson_lower_bound(slow, len(times), _DEVIATIONS) > max(0.05, could_be_slow):
        crossed = f"{slow} of its {len(times)} jobs took over {slow_s:.2f} s, against a p95 of {before.p95_s:.2f} s."
    is_within = after.failed <= tolerated_failure_rate * after.jobs and slow <= 0.05 * len(times)
    is_within = is_within and after.unsettled <= tolerated_unsettled_rate * after.jobs
    return LiveFigures(baseline=before, candidate=after, slow=slow, crossed=crossed, is_within=is_within)

"""Whether a canary's live jobs are past its rollback threshold. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from apps.capacity.figures import least_share, percentile
from apps.rollouts.evidence import LiveFigures, Traffic

FEWEST_FOR_P95 = 10
_DEVIATIONS = 3
"""It is looked at every few seconds for hours, so each look must be hard to pass by chance."""
_MOST_DOUBT = 0.25
"""Or a baseline of very few jobs would excuse a candidate that fails them all."""
_FLOOR_S = 0.05


@dataclass(frozen=True)
class Threshold:
    failure_rise: float = 0.05
    """How much larger a share of its jobs may fail."""
    slowdown: float = 0.5
    """How much longer its p95 may be, as a share."""


class Try(NamedTuple):
    """One attempt at a live job."""

    seconds: float
    failed: bool


def _traffic(tries: Sequence[Try]) -> Traffic:
    times = [it.seconds for it in tries if not it.failed]
    p50_s, p95_s = (round(percentile(times, share), 3) if times else None for share in (0.5, 0.95))
    return Traffic(jobs=len(tries), failed=len(tries) - len(times), p50_s=p50_s, p95_s=p95_s)


def _could_be(hits: int, total: int) -> float:
    """The baseline's share is a sample too, and what a site does to both must not read as the candidate's fault."""
    return min(1 - least_share(total - hits, total, 2), hits / max(1, total) + _MOST_DOUBT)


def judge(baseline: Sequence[Try], candidate: Sequence[Try], threshold: Threshold) -> LiveFigures:
    before, after = _traffic(baseline), _traffic(candidate)
    failing = before.failed / max(1, before.jobs) + threshold.failure_rise
    done = [it.seconds for it in candidate if not it.failed]
    slow, slow_s = 0, 0.0
    if before.p95_s is not None and before.jobs - before.failed >= FEWEST_FOR_P95:
        slow_s = before.p95_s * (1 + threshold.slowdown) + _FLOOR_S
        slow = sum(seconds > slow_s for seconds in done)
    could_fail = _could_be(before.failed, before.jobs) + threshold.failure_rise
    could_be_slow = _could_be(sum(it.seconds > slow_s for it in baseline if not it.failed), before.jobs - before.failed)
    crossed = None
    if after.failed > 1 and least_share(after.failed, after.jobs, _DEVIATIONS) > could_fail:
        crossed = f"{after.failed} of its {after.jobs} jobs failed, against {before.failed} of {before.jobs}."
    elif slow >= 5 and least_share(slow, len(done), _DEVIATIONS) > max(0.05, could_be_slow):
        crossed = f"{slow} of its {len(done)} jobs took over {slow_s:.2f} s, against a p95 of {before.p95_s:.2f} s."
    is_within = after.failed <= failing * after.jobs and slow <= 0.05 * len(done)
    return LiveFigures(baseline=before, candidate=after, slow=slow, crossed=crossed, is_within=is_within)

"""From the blocks of a comparison to its verdict. Pure."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from apps.jobspec.attempt import MB
from apps.rollouts.comparison import confidence_intervals
from apps.rollouts.comparison.confidence_intervals import Verdict
from apps.rollouts.evidence import Block, Figure, Findings, Side, Tolerances

MIN_COMPLETION_TOLERANCE = 0.05
"""Tolerated even under a stricter objective: it takes 70 jobs to rule out this much, and 350 for one point."""
_UNSEEN_FAILURES = 3.5
"""So many can be due in a run of jobs, and by a chance of 3% not one of them come."""


class Metric(NamedTuple):
    name: str
    unit: str
    read: Callable[[Block], float]
    tolerance: str
    floor: float
    """A change smaller than this is tolerated, however small the figure."""
    more_is_better: bool = False


def _build_phase_reader(name: str, rank: str) -> Callable[[Block], float]:
    return lambda block: getattr(block.step.phases_ms[name], rank) if name in block.step.phases_ms else 0


def _count_jobs(block: Block) -> int:
    """Whether a job completes is told by all that the block ran, warm or not."""
    return block.step.completed + sum(block.step.failures.values()) + block.step.unobserved_jobs


def _count_failures(block: Block) -> int:
    return sum(block.step.failures.values()) + block.step.unobserved_failures


def _get_completion_percent(block: Block) -> float:
    return 100 * (_count_jobs(block) - _count_failures(block)) / max(1, _count_jobs(block))


METRICS = (
    Metric("completion", "%", _get_completion_percent, "completion", 0, more_is_better=True),
    Metric("throughput", "jobs/s", lambda block: block.step.jobs_per_s, "throughput", 0, more_is_better=True),
    Metric("p95", "ms", _build_phase_reader("total", "p95"), "p95", 50),
    Metric("memory", "MB", lambda block: block.step.usage.pss_at_peak_bytes / MB, "memory", 30),
    Metric("launch", "ms", lambda block: block.launch_s * 1000, "p95", 500),
    Metric("creation", "ms", _build_phase_reader("context", "p50"), "p95", 50),
    Metric("cleanup", "ms", _build_phase_reader("close", "p50"), "p95", 50),
)


def get_side(index: int) -> Side:
    """Baseline, candidate, candidate, baseline: a steady drift then favours neither."""
    return Side.BASELINE if index % 4 in (0, 3) else Side.CANDIDATE


def compare_metrics(blocks: Sequence[Block], tolerances: Tolerances) -> list[Figure]:
    """Each block is paired with its neighbour. It takes two pairs."""
    whole = blocks[: len(blocks) // 2 * 2]
    baseline, candidate = ([it for it in whole if it.side == side] for side in Side)
    return [compare_metric(it, baseline, candidate, tolerances) for it in METRICS] if len(baseline) > 1 else []


def compare_metric(
    measure: Metric, baseline: Sequence[Block], candidate: Sequence[Block], tolerances: Tolerances
) -> Figure:
    before, after = ([measure.read(block) for block in side] for side in (baseline, candidate))
    sign = -1 if measure.more_is_better else 1
    worse_by = confidence_intervals.get_mean_interval(
        [sign * (new - old) for old, new in zip(before, after, strict=True)]
    )
    if measure.name == "completion":
        # Blocks without a failure do not vary at all, so their interval has no width however few their jobs are.
        failed = sum(map(_count_failures, candidate))
        unseen = 100 * (_UNSEEN_FAILURES + 2 * math.sqrt(failed)) / max(1, sum(map(_count_jobs, candidate)))
        worse_by = worse_by._replace(high=max(worse_by.high, worse_by.mean + unseen))
    tolerated = max(measure.floor, getattr(tolerances, measure.tolerance) * statistics.fmean(before))
    numbers = {"baseline": statistics.fmean(before), "candidate": statistics.fmean(after), "tolerated": tolerated}
    numbers |= {"worse_by": worse_by.mean, "low": worse_by.low, "high": worse_by.high}
    return Figure(
        name=measure.name,
        unit=measure.unit,
        verdict=confidence_intervals.get_verdict(worse_by, tolerated, len(before)),
        **{name: round(value, 3) for name, value in numbers.items()},
    )


def get_verdict(findings: Findings) -> tuple[Verdict, str]:
    """With the reason, which holds nothing of the pages."""
    by_verdict = {it: [one for one in findings.figures if one.verdict == it] for it in Verdict}
    reasons = [_describe_regression(it) for it in by_verdict[Verdict.BLOCKED]]
    if by_aspect := {it.aspect: it.summary for it in reversed(findings.output or ()) if it.differs}:
        reasons += ["Its output differs.", *(f"{it.capitalize()}: {by_aspect[it]}" for it in sorted(by_aspect))]
    if reasons:
        return Verdict.BLOCKED, " ".join(reasons)
    if (
        len(findings.blocks) < 2 * confidence_intervals.CHECKPOINTS[0]
        or not findings.figures
        or findings.output is None
    ):
        return Verdict.INCONCLUSIVE, "There were too few blocks, or too few outputs, to judge by."
    if unsure := [it.name for it in by_verdict[Verdict.INCONCLUSIVE]]:
        return Verdict.INCONCLUSIVE, f"A regression beyond the tolerance is not ruled out for: {', '.join(unsure)}."
    return Verdict.PASS, "No figure is worse by more than its tolerance, and the output is the same."


def _describe_regression(figure: Figure) -> str:
    return (
        f"Its {figure.name} is {figure.candidate:.4g} {figure.unit} against {figure.baseline:.4g}, "
        f"and a change of {figure.tolerated:.3g} is tolerated."
    )

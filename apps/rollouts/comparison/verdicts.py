"""Compute a comparison's figures and verdict from its blocks. No database access."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from apps.core.units import MB
from apps.jobs.trials import settling
from apps.jobs.warning_codes import NOT_SETTLED
from apps.rollouts.comparison import confidence_intervals
from apps.rollouts.comparison.confidence_intervals import CHECKPOINTS
from apps.rollouts.evidence import Block, Figure, Findings, Side, Tolerances, Verdict

MIN_COMPLETION_TOLERANCE = 0.05
"""Applies even under a stricter objective: ruling out a drop of 5 points takes 70 jobs, and of 1 point 350."""
_UNSEEN_FAILURES = 3.5
"""When this many failures are expected in a run of jobs, there is still a 3% chance that none occurs."""


class Metric(NamedTuple):
    name: str
    unit: str
    read: Callable[[Block], float]
    tolerance: str
    floor: float
    """A change smaller than this is always tolerated."""
    more_is_better: bool = False


def _build_phase_reader(name: str, rank: str) -> Callable[[Block], float]:
    return lambda block: getattr(block.step.phases_ms[name], rank) if name in block.step.phases_ms else 0


def _count_jobs(block: Block) -> int:
    """Count every job that the block ran, including its warm-up."""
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
    """Return the side that runs a block. The order is baseline, candidate, candidate, baseline, to cancel out drift."""
    return Side.BASELINE if index % 4 in (0, 3) else Side.CANDIDATE


def compare_metrics(blocks: Sequence[Block], tolerances: Tolerances) -> list[Figure]:
    """Return a figure for each metric, pairing neighbouring blocks. At least two pairs are needed."""
    paired = blocks[: len(blocks) // 2 * 2]
    baseline, candidate = ([block for block in paired if block.side == side] for side in Side)
    return [compare_metric(metric, baseline, candidate, tolerances) for metric in METRICS] if len(baseline) > 1 else []


def compare_metric(
    metric: Metric, baseline: Sequence[Block], candidate: Sequence[Block], tolerances: Tolerances
) -> Figure:
    before, after = ([metric.read(block) for block in side] for side in (baseline, candidate))
    sign = -1 if metric.more_is_better else 1
    differences = [sign * (new - old) for old, new in zip(before, after, strict=True)]
    worse_by = confidence_intervals.get_mean_interval(differences)
    if metric.name == "completion":
        # Blocks without failures have no variance, so their interval would have no width however few jobs they ran.
        failed = sum(map(_count_failures, candidate))
        unseen = 100 * (_UNSEEN_FAILURES + 2 * math.sqrt(failed)) / max(1, sum(map(_count_jobs, candidate)))
        worse_by = worse_by._replace(high=max(worse_by.high, worse_by.mean + unseen))
    tolerated = max(metric.floor, getattr(tolerances, metric.tolerance) * statistics.fmean(before))
    numbers = {"baseline": statistics.fmean(before), "candidate": statistics.fmean(after), "tolerated": tolerated}
    numbers |= {"worse_by": worse_by.mean, "low": worse_by.low, "high": worse_by.high}
    return Figure(
        name=metric.name,
        unit=metric.unit,
        verdict=confidence_intervals.get_verdict(worse_by, tolerated, len(before)),
        **{name: round(value, 3) for name, value in numbers.items()},
    )


def get_verdict(findings: Findings) -> tuple[Verdict, str]:
    """Return the verdict and its reason, which contains no page content."""
    reasons = [_describe_regression(figure) for figure in findings.figures if figure.verdict == Verdict.BLOCKED]
    if summaries := {output.aspect: output.summary for output in reversed(findings.output or ()) if output.differs}:
        reasons.append("Its output differs.")
        reasons += [f"{aspect.capitalize()}: {summary}" for aspect, summary in sorted(summaries.items())]
    if reasons:
        return Verdict.BLOCKED, " ".join(reasons)
    if len(findings.blocks) < 2 * CHECKPOINTS[0] or not findings.figures or findings.output is None:
        return Verdict.INCONCLUSIVE, "There were too few blocks, or too few outputs, to judge by."
    if unsure := [figure.name for figure in findings.figures if figure.verdict == Verdict.INCONCLUSIVE]:
        return Verdict.INCONCLUSIVE, f"A regression beyond the tolerance is not ruled out for: {', '.join(unsure)}."
    return Verdict.PASS, "No figure is worse by more than its tolerance, and the output is the same."


def describe_settling(findings: Findings, class_name: str) -> list[str]:
    """Return sentences that say how jobs with the warning `not_settled` were counted, if there were any."""
    if findings.settles_alone is False:
        return [settling.describe_never_settles(class_name)]
    baseline, candidate = (
        sum(block.step.error_codes.get(NOT_SETTLED, 0) for block in findings.blocks if block.side == side)
        for side in Side
    )
    if not baseline + candidate:
        return []
    sides = f"The baseline had {baseline} of them, and the candidate {candidate}."
    return [settling.describe_failures(baseline + candidate), sides]


def _describe_regression(figure: Figure) -> str:
    return (
        f"Its {figure.name} is {figure.candidate:.4g} {figure.unit} against {figure.baseline:.4g}, "
        f"and a change of {figure.tolerated:.3g} is tolerated."
    )

"""Student's t confidence intervals, and the verdicts that they support."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from apps.rollouts.evidence import Verdict

CHECKPOINTS = (4, 6, 9, 13, 19, 28, 42, 63)
"""The numbers of block pairs after which a comparison checks its figures. It checks once more on timeout."""
FALSE_PASS_RISK = 0.05
"""The probability, over all checkpoints together, that a figure which is worse by exactly its tolerance passes."""


def get_worst_verdict(verdicts: Sequence[Verdict]) -> Verdict:
    """Return the worst verdict, or `inconclusive` if there are none."""
    return max(verdicts, key=list(Verdict).index, default=Verdict.INCONCLUSIVE)


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def _get_t_probability(t: float, freedom: int) -> float:
    """Return P(|T| < t) for Student's t, by the finite series for integer degrees of freedom."""
    angle = math.atan(t / math.sqrt(freedom))
    is_odd, cosine = freedom % 2, math.cos(angle)
    term, total = cosine if is_odd else 1.0, 0.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if is_odd else math.sin(angle) * total


@cache
def get_t_critical_value(chance: float, freedom: int) -> float:
    """Return the value that Student's t exceeds with the given probability."""
    low, high = 0.0, 1e4
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _get_t_probability(middle, freedom) < 1 - 2 * chance else (low, middle)
    return high


def get_mean_interval(differences: Sequence[float]) -> Interval:
    """Return the confidence interval of the mean, with the risk split equally between the checkpoints.

    A pass needs every figure to pass, so the number of figures needs no correction.
    """
    mean, count = statistics.fmean(differences), len(differences)
    critical_value = get_t_critical_value(FALSE_PASS_RISK / (len(CHECKPOINTS) + 1), count - 1)
    margin = critical_value * statistics.stdev(differences) / math.sqrt(count)
    return Interval(mean, mean - margin, mean + margin)


def get_verdict(worse_by: Interval, tolerated: float, pairs: int) -> Verdict:
    if worse_by.low > tolerated:
        return Verdict.BLOCKED
    return Verdict.PASS if worse_by.high <= tolerated and pairs >= CHECKPOINTS[0] else Verdict.INCONCLUSIVE

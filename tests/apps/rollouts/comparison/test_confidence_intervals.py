"""Confidence intervals and their verdicts."""

import math

import pytest

from apps.capacity.loadtest.step_statistics import wilson_lower_bound
from apps.rollouts.comparison import confidence_intervals
from apps.rollouts.comparison.confidence_intervals import Interval
from apps.rollouts.evidence import Verdict

TABLE = {
    1: (6.314, 12.706, 63.657),
    2: (2.920, 4.303, 9.925),
    3: (2.353, 3.182, 5.841),
    4: (2.132, 2.776, 4.604),
    5: (2.015, 2.571, 4.032),
    10: (1.812, 2.228, 3.169),
    27: (1.703, 2.052, 2.771),
    60: (1.671, 2.000, 2.660),
}


@pytest.mark.parametrize("freedom", TABLE)
def test_students_t_is_that_of_the_tables(freedom):
    values = [confidence_intervals.get_t_critical_value(chance, freedom) for chance in (0.05, 0.025, 0.005)]
    assert values == pytest.approx(TABLE[freedom], abs=0.001)


def test_an_interval_spends_one_looks_part_of_the_risk():
    mean, low, high = confidence_intervals.get_mean_interval([1, 2, 3, 6])
    assert (mean, low + high) == pytest.approx((3, 6))
    assert (high - mean) / (math.sqrt(14 / 3) / 2) == pytest.approx(
        confidence_intervals.get_t_critical_value(0.05 / 9, 3)
    )


@pytest.mark.parametrize(
    ("low", "high", "pairs", "verdict"),
    [
        (-5, 10, 4, "pass"),
        (-5, 10, 3, "inconclusive"),
        (-5, 10.1, 63, "inconclusive"),
        (10, 20, 63, "inconclusive"),
        (10.1, 20, 4, "blocked"),
    ],
)
def test_only_an_interval_on_one_side_of_the_tolerance_decides(low, high, pairs, verdict):
    assert confidence_intervals.get_verdict(Interval((low + high) / 2, low, high), 10, pairs) == verdict


def test_the_worst_verdict_counts_and_none_is_no_pass():
    assert (
        confidence_intervals.get_worst_verdict([Verdict.PASS, Verdict.BLOCKED, Verdict.INCONCLUSIVE]) == Verdict.BLOCKED
    )
    assert (
        confidence_intervals.get_worst_verdict([Verdict.PASS, Verdict.INCONCLUSIVE])
        == confidence_intervals.get_worst_verdict([])
        == Verdict.INCONCLUSIVE
    )


@pytest.mark.parametrize(("hits", "total", "least"), [(0, 0, 0), (0, 20, 0), (10, 10, 0.7225), (50, 100, 0.4038)])
def test_wilsons_lower_bound(hits, total, least):
    assert wilson_lower_bound(hits, total, 1.96) == pytest.approx(least, abs=0.0001)

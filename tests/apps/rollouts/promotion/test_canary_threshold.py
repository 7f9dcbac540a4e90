"""The canary's rollback threshold, including simulations of its error rates."""

import random

import pytest

from apps.rollouts.models import Threshold
from apps.rollouts.promotion import canary_metrics, canary_threshold
from apps.rollouts.promotion.canary_threshold import LiveAttempt


def tries(count, *, failed=0, seconds=1.0):
    return [LiveAttempt(seconds, index < failed) for index in range(count)]


def judge(baseline, candidate, **limits):
    return canary_threshold.evaluate(baseline, candidate, Threshold(**limits))


def test_failures_cross_it_only_beyond_those_of_the_active_release():
    assert judge(tries(100), tries(20, failed=10)).crossed == "10 of its 20 jobs failed, against 0 of 100."
    assert judge(tries(100, failed=50), tries(20, failed=10)).crossed is None
    assert judge(tries(100), tries(20, failed=10), failure_rise=0.5).crossed is None


def test_one_failure_does_not_cross_it_and_is_not_within_it():
    figures = judge(tries(100), tries(1, failed=1))
    assert (figures.crossed, figures.is_within) == (None, False)


def test_failures_cross_it_with_nothing_to_compare_them_with():
    assert judge([], tries(5, failed=5)).crossed


def test_slow_jobs_cross_it():
    assert judge(tries(50), tries(8, seconds=2)).crossed == "8 of its 8 jobs took over 1.55 s, against a p95 of 1.00 s."
    assert judge(tries(50), tries(200, seconds=2), slowdown=1).is_within
    assert judge(tries(50, seconds=0.01), tries(200, seconds=0.05)).is_within
    assert judge(tries(canary_threshold.MIN_JOBS_FOR_P95 - 1), tries(200, seconds=9)).crossed is None


TIMES = {
    "steady": lambda rng: rng.lognormvariate(0, 0.2),
    "long-tailed": lambda rng: rng.lognormvariate(0, 1),
    "two kinds of page": lambda rng: rng.lognormvariate(0, 0.1) * (5 if rng.random() < 0.1 else 1),
}


def jobs_until_crossed(rng, times, *, share, usual=0.0, failing=0.0, slower=1.0, jobs=400):
    """Return how many jobs a canary with `share` of the traffic runs before it crosses, or None if it never does."""
    baseline, candidate = [LiveAttempt(TIMES[times](rng), rng.random() < usual) for _ in range(20)], []
    while len(candidate) < jobs:
        if rng.random() >= share:
            baseline.append(LiveAttempt(TIMES[times](rng), rng.random() < usual))
            continue
        candidate.append(LiveAttempt(slower * TIMES[times](rng), rng.random() < usual + failing))
        is_look = len(candidate) % (4 if len(candidate) < 60 else 20) == 0
        if is_look and judge(baseline[-canary_metrics.WINDOW_JOBS :], candidate[-canary_metrics.WINDOW_JOBS :]).crossed:
            return len(candidate)
    return None


@pytest.mark.parametrize("times", TIMES)
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_healthy_canary_is_almost_never_rolled_back(times, share):
    rng = random.Random(f"{times} {share}")
    ends = [jobs_until_crossed(rng, times, share=share, usual=usual) for usual in (0, 0.03, 0.15, 0.4) * 25]
    assert len(list(filter(None, ends))) <= 1


@pytest.mark.parametrize(("fault", "within"), [({"failing": 1}, 20), ({"failing": 0.4}, 120), ({"slower": 3}, 40)])
def test_a_bad_canary_is_rolled_back_soon(fault, within):
    rng = random.Random(str(fault))
    assert all(jobs_until_crossed(rng, "steady", share=0.3, usual=0.01, jobs=within, **fault) for _ in range(100))

"""Alert rules, on readings that are 5 s apart."""

import math
import random
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.core.units import MB
from apps.incidents import periods
from apps.incidents.alerts import rules as alert_rules
from apps.incidents.alerts import services as alert_services
from apps.incidents.metrics import histograms
from apps.incidents.metrics.aggregates import Aggregate
from apps.incidents.models import Reading

START = datetime(2027, 1, 1, tzinfo=UTC)
MAX_AGE_S = 600
GROWING = {
    "queue_age": partial(alert_rules.check_queue_age, max_age_s=MAX_AGE_S),
    "close_time": alert_rules.check_close_time,
    "residual_memory": alert_rules.check_residual_memory,
    "memory_margin": alert_rules.check_memory_margin,
}
RULES = GROWING | {"monopoly": alert_rules.check_monopoly, "timeouts": alert_rules.check_timeouts}
heights = st.floats(0.001, 1)


def reading(at, trouble=0.0, *, counts=None, **levels):
    """`trouble` goes from 0, where all is well, to 1, where every signal that could grow is as bad as it gets."""
    levels = {
        "queued": 100,
        "queue_age_s": trouble * MAX_AGE_S,
        "running": 4,
        "residual_bytes": (200 + trouble * 4000) * MB,
        "memory_share": 0.9 * (1 - trouble),
        "emergency_memory": 0.1,
    } | levels
    phases = {"close": {histograms.get_bucket(30 + trouble * 7000): 10}}
    counts = counts or {"attempts:succeeded": 10}
    return Reading(
        at=START + periods.to_timedelta(at), span_s=periods.to_seconds(1), levels=levels, counts=counts, phases=phases
    )


def summaries_of(readings):
    minutes = (readings[at : at + periods.SUMMARY] for at in range(0, len(readings), periods.SUMMARY))
    return [
        Reading(at=minute[-1].at, span_s=periods.to_seconds(len(minute)), **vars(Aggregate.from_readings(minute)))
        for minute in minutes
    ]


def raised_in(readings, size, rules=RULES):
    """Return the rules that match at any time, with a window of `size` readings."""
    length = timedelta(seconds=size * readings[0].span_s)
    ends = range(size // 2, len(readings))
    windows = [alert_rules.Window(readings[max(0, end - size) : end + 1], readings[end].at, length) for end in ends]
    return {name for name, rule in rules.items() if any(map(rule, windows))}


def quick(readings, rules=RULES):
    return raised_in(readings, periods.TREND, rules)


def slow(readings, rules=RULES, size=alert_services.SLOW_WINDOWS[0]):
    return raised_in(summaries_of(readings), size, rules)


def test_readings_are_5_s_apart_by_default():
    assert periods.to_seconds(1) == 5


@settings(max_examples=25)
@given(heights, st.sampled_from([1, 2]), st.integers(1, 100_000))
def test_a_5_s_spike_raises_nothing(height, readings_that_see_it, timeouts):
    spike = {"counts": {"attempts:timeout": timeouts}, "is_short": 1, "keeps_out": 3}
    during = range(24, 24 + readings_that_see_it)
    assert quick([reading(at, height, **spike) if at in during else reading(at) for at in range(50)]) == set()


@settings(max_examples=25)
@given(heights, st.randoms(use_true_random=False), st.integers(72, 84))
def test_a_step_raises_nothing(height, chance, step_at):
    readings = [reading(at, height * (0.95 * (at >= step_at) + 0.05 * chance.random())) for at in range(168)]
    assert quick(readings[step_at - 24 : step_at + 24], GROWING) | slow(readings, GROWING) == set()


@settings(max_examples=20)
@given(heights, st.integers())
def test_noise_raises_nothing(height, seed):
    chance = random.Random(seed)
    readings = [reading(at, height * chance.random()) for at in range(180)]
    assert quick(readings, GROWING) | slow(readings, GROWING) == set()


def test_what_keeps_getting_worse_is_raised_before_it_is_at_its_worst():
    assert quick([reading(at, at / 40) for at in range(34)]) == set(GROWING)


def leak(mb_per_minute, readings, seed=0):
    """Simulate a leak as the agent sees it: measured at every third reading, with noise."""
    chance = random.Random(seed)
    weights = [200 + mb_per_minute * at / 4 + chance.uniform(-10, 10) for at in range(readings // 3 + 1)]
    return [reading(at, residual_bytes=weights[at // 3] * MB) for at in range(readings)]


@settings(max_examples=15)
@given(st.floats(120, 2000), st.integers())
def test_a_leak_is_raised_within_two_minutes(mb_per_minute, seed):
    assert quick(leak(mb_per_minute, 25, seed)) == {"residual_memory"}


@pytest.mark.parametrize(("mb_per_minute", "minutes"), list(zip((20, 5, 1), alert_services.SLOW_WINDOWS, strict=True)))
def test_a_slower_leak_is_raised_by_a_longer_window(mb_per_minute, minutes):
    readings, rule = leak(mb_per_minute, minutes * periods.SUMMARY), {"leak": alert_rules.check_residual_memory}
    assert (quick(readings[:100], rule), slow(readings, rule, minutes)) == (set(), {"leak"})


def test_a_browser_that_grows_with_its_work_is_no_leak():
    assert quick([reading(at, residual_bytes=at * 20 * MB, running=at // 3) for at in range(25)]) == set()


def test_a_trial_is_no_trend():
    assert quick([reading(at, at / 40, on_trial=1, is_short=1) for at in range(34)]) == set()


def test_a_trend_whose_values_have_ceased_is_over():
    readings = [reading(at, at / 30) for at in range(24)]
    now, later = (
        alert_rules.Window(readings, readings[-1].at + periods.to_timedelta(gap), periods.to_timedelta(24))
        for gap in (0, 4)
    )
    assert [(bool(rule(now)), rule(later)) for rule in GROWING.values()] == [(True, None)] * 4


def burst(jobs, lasts_s, at_once):
    """All queued at one moment. They start `at_once` at a time."""
    job_s = lasts_s / math.ceil(jobs / at_once)
    left = [max(0, jobs - at_once * int(periods.to_seconds(at) / job_s)) for at in range(int(MAX_AGE_S / 5))]
    return [
        reading(at, queued=queued, queue_age_s=periods.to_seconds(at) * bool(queued)) for at, queued in enumerate(left)
    ]


@settings(max_examples=25)
@given(st.integers(60, 100_000), st.floats(10, 0.8 * MAX_AGE_S), st.integers(1, 8))
def test_a_burst_that_will_drain_in_time_raises_nothing(jobs, lasts_s, at_once):
    assert quick(burst(jobs, lasts_s, at_once), {"queue_age": RULES["queue_age"]}) == set()


def test_a_burst_that_will_not_is_raised_long_before_its_jobs_expire():
    assert quick(burst(1000, 2 * MAX_AGE_S, 4)[:40]) == {"queue_age"}


@settings(max_examples=15)
@given(st.lists(st.integers(0, 10_000), min_size=26, max_size=26), st.sampled_from(["application", "policy"]))
def test_application_failures_raise_nothing(failures, kind):
    counts = [{f"attempts:{kind}": count, f"failed:{kind}": count, "completed:failed": count} for count in failures]
    assert quick([reading(at, counts=attempts) for at, attempts in enumerate(counts)]) == set()


@pytest.mark.parametrize(("late", "in_time", "raised"), [(1, 0, {"timeouts"}), (6, 4, {"timeouts"}), (4, 6, set())])
def test_timeouts_are_raised_once_they_are_the_normal_way_out(late, in_time, raised):
    counts = {"attempts:timeout": late, "attempts:succeeded": in_time, "attempts:cancelled": 50}
    assert quick([reading(at, counts=counts) for at in range(25)]) == raised


@pytest.mark.parametrize(("level", "rule"), [("keeps_out", "monopoly"), ("is_short", "memory_margin")])
def test_a_condition_is_raised_when_it_has_held_throughout_and_still_does(level, rule):
    assert quick([reading(at, **{level: 1}) for at in range(25)]) == {rule}
    assert quick([reading(at, **{level: int(24 <= at < 43)}) for at in range(70)]) == set()

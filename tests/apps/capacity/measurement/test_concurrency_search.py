"""The search for a limit, against hosts and sites that are simulated."""

import math
import random
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.capacity.evidence import Cause, Miss, Objectives, PidsUsage, Soak
from apps.capacity.loadtest import step_statistics
from apps.capacity.loadtest.load_generator import ObservationPeriod
from apps.capacity.loadtest.step_statistics import TrialRun
from apps.capacity.measurement import analysis, concurrency_search, mixed_classes
from apps.capacity.measurement.concurrency_search import SearchBounds, StopReason
from apps.core.units import MB
from apps.fleet.limits import EffectiveLimit
from tests.support.factories import evidence

MEMORY = 64_000 * MB
ROOMY = SearchBounds(margin_bytes=MEMORY / 5)


def simulated(at, rate, *, outside_s=0.0, connect_s=0.0, cpu=0.3, **fields):
    step = evidence.step(at, rate, cpu=cpu, **fields)
    step.phases_ms |= {
        "outside": evidence.distribution(1000 * outside_s),
        "connect": evidence.distribution(1000 * connect_s),
    }
    return step


def site_of(at_once, served_s, overhead_s=0.15):
    def system(at):
        rate = min(at / (served_s + overhead_s), at_once / served_s)
        return simulated(at, rate, outside_s=at / rate - overhead_s, cpu=min(0.8, rate / 100))

    return system


def host_of(cores, cpu_s, wait_s):
    def system(at):
        rate = ((at / (cpu_s + wait_s)) ** -4 + (cores / cpu_s) ** -4) ** -0.25
        return simulated(at, rate, cpu=rate * cpu_s / cores)

    return system


def searched(system, bounds=ROOMY, p95_s=None, noise=None):
    steps = []

    def run(at):
        assert at not in [step.concurrency for step in steps]
        step = system(at)
        step.jobs_per_s *= noise.gauss(1, 0.01) if noise else 1
        step.missed = step.missed or step_statistics.find_missed_objective(
            step, Objectives(p95_s=p95_s, success_rate=0.99)
        )
        concurrency_search.add_step(step, steps)

    run(1)
    while not isinstance(up := concurrency_search.next_higher_concurrency(steps, bounds, 8), StopReason):
        run(up)
    while between := concurrency_search.next_intermediate_concurrency(steps, bounds):
        run(between)
    assert len(steps) <= 20
    return (
        concurrency_search.choose_step(steps, bounds),
        analysis.find_bottleneck(steps, up, has_proxy=False).cause,
        steps,
    )


@settings(max_examples=60)
@given(st.integers(1, 60), st.floats(1, 5), st.integers(0, 999))
def test_a_site_s_own_limit_is_found_and_the_site_is_blamed(at_once, served_s, seed):
    chosen, cause, steps = searched(site_of(at_once, served_s), noise=random.Random(seed))
    assert cause == Cause.SITE
    assert chosen.concurrency == pytest.approx(at_once, abs=max(1, at_once / 4))
    assert chosen.concurrency < min(step.concurrency for step in steps if step.missed)


@settings(max_examples=60)
@given(st.integers(1, 16), st.floats(0.2, 1), st.floats(0, 3), st.none() | st.floats(1.5, 4))
def test_the_choice_keeps_the_objective_and_nine_tenths_of_what_any_limit_gives_within_it(cores, cpu_s, wait_s, slack):
    system = host_of(cores, cpu_s, wait_s)
    p95_s = slack and slack * system(1).phases_ms["total"].p95 / 1000
    chosen, cause, _ = searched(system, SearchBounds(MEMORY / 5), p95_s)
    every = (system(at) for at in range(1, min(concurrency_search.MAX_CONCURRENCY, 4 * chosen.concurrency)))
    within = [step for step in every if not p95_s or step.phases_ms["total"].p95 <= 1000 * p95_s]
    assert chosen.concurrency in [step.concurrency for step in within]
    assert chosen.jobs_per_s >= 0.9 * max(step.jobs_per_s for step in within)
    assert cause == Cause.CPU


@given(st.integers(2000, 20_000))
def test_no_step_is_tried_that_would_use_up_the_margin(memory_mb):
    bounds = SearchBounds(memory_mb * MB / 5)
    chosen, cause, steps = searched(lambda at: simulated(at, at / 2, cpu=0.001, memory_bytes=memory_mb * MB), bounds)
    assert cause == Cause.MEMORY
    assert min(step.usage.available_at_peak_bytes for step in steps) >= bounds.margin_bytes
    assert chosen.concurrency >= 0.85 * max(step.concurrency for step in steps)


@given(st.integers(500, 3000))
def test_no_step_is_tried_that_would_come_near_pids_max(limit):
    def system(at):
        step, at_rest = simulated(at, at / 2, cpu=0.001), limit - 50 - 90 * math.ceil(at / 8)
        step.usage.pids = PidsUsage(
            limit=limit, margin=200, available_at_rest=at_rest, available_at_peak=at_rest - 14 * at
        )
        return step

    _, cause, steps = searched(system)
    assert cause == Cause.PROCESSES
    assert 200 <= min(step.usage.pids.available_at_peak for step in steps) < 200 + 114 + limit / 10


@pytest.mark.parametrize(
    ("wall", "most", "cause"),
    [({"identities": 5}, 5, Cause.IDENTITY), ({"route_jobs": 7}, 7, Cause.ROUTE), ({"route_rate": 3}, 6, Cause.ROUTE)],
)
def test_the_search_ends_at_a_ceiling_outside_the_host(wall, most, cause):
    chosen, bottleneck, steps = searched(lambda at: simulated(at, at / 2, cpu=0.01), SearchBounds(0, **wall))
    assert (chosen.concurrency, bottleneck) == (most, cause)
    assert "route_rate" in wall or max(step.concurrency for step in steps) == most


def test_a_site_that_refuses_past_its_limit_gives_the_last_step_that_it_served_whole():
    def system(at):
        refused = {"failures": {"application": 9}, "error_codes": {"http_error": 9}} if at > 7 else {}
        return simulated(at, min(at, 7), cpu=0.05, **refused)

    chosen, cause, _ = searched(system)
    assert (chosen.concurrency, cause) == (7, Cause.SITE)


def failing_as(code):
    return {"missed": Miss.SUCCESS_RATE, "failures": {"infrastructure": 3}, "error_codes": {code: 3}}


@pytest.mark.parametrize(
    ("slow", "has_proxy", "cause"),
    [
        ({"outside_s": 1.9}, True, Cause.SITE),
        ({"outside_s": 1.9, "connect_s": 1.5}, True, Cause.ROUTE),
        ({"outside_s": 1.9, "connect_s": 1.5}, False, Cause.SITE),
        ({"outside_s": 0.6, "cpu": 1}, False, Cause.CPU),
        ({"missed": Miss.MARGIN}, False, Cause.MEMORY),
        ({"missed": Miss.PIDS_MARGIN}, False, Cause.PROCESSES),
        (failing_as("out_of_processes"), False, Cause.PROCESSES),
        (failing_as("out_of_sockets") | {"cpu": 0.2}, False, Cause.HOST),
        (failing_as("out_of_sockets") | {"cpu": 1}, False, Cause.HOST),
        (failing_as("disk_full") | {"cpu": 0.2}, False, Cause.HOST),
    ],
)
def test_the_bottleneck_is_where_the_added_time_went(slow, has_proxy, cause):
    steps = [simulated(4, 4), simulated(8, 4, **{"missed": Miss.NO_GROWTH} | slow)]
    assert analysis.find_bottleneck(steps, StopReason.FAILED, has_proxy=has_proxy).cause == cause


def run(started, held_s, state="succeeded", **fields):
    return TrialRun(uuid4(), started, started=started, finished=started + held_s, state=state, **fields)


@given(st.floats(2.01, 3.99), st.floats(4.5, 9))
def test_throughput_does_not_depend_on_where_the_period_cuts_a_wave_of_jobs(since, until):
    runs = [run(wave * 2, 2) for wave in range(6) for _ in range(8)]
    step = step_statistics.build_step(runs, since, until, EffectiveLimit(8, 8, 8), 1, evidence.step(1, 1).usage)
    assert (step.jobs_per_s, step.busy) == (4, 8)


def test_only_correct_jobs_count_and_those_stopped_on_purpose_count_neither_way():
    failed = {"state": "failed", "error_kind": "network", "error_code": "connection_refused"}
    runs = [run(0, 1), run(1, 1, **failed), run(2, 1, "failed", stop_reason="timeout"), run(3, 1, **failed), run(4, 1)]
    step = step_statistics.build_step(runs, 0, 5, EffectiveLimit(1, 1, 1), 1, evidence.step(1, 1).usage)
    assert (step.completed, step.jobs_per_s, step.failures) == (2, 0.5, {"network": 2})
    assert step_statistics.find_missed_objective(step, Objectives(p95_s=None, success_rate=0.9)) == Miss.SUCCESS_RATE
    assert step_statistics.find_missed_objective(step, Objectives(p95_s=0.9, success_rate=0.5)) == Miss.P95
    assert step_statistics.find_missed_objective(step, Objectives(p95_s=1, success_rate=0.5)) is None


def test_a_distribution_is_of_values_that_were_seen():
    times = step_statistics.compute_distribution(list(range(200, 0, -1)))
    assert (times.p50, times.p95, times.p99, times.max, times.mean) == (100, 190, 198, 200, 100.5)


def test_a_step_is_held_until_its_halves_agree_or_its_time_is_up():
    period = ObservationPeriod(3, 6, max_spread=0.1)
    steady, slowing = [run(at, 1) for at in range(8)], [run(at, 1 + at / 4) for at in range(8)]
    assert [period.is_over(steady, seconds, 2) for seconds in (2, 3)] == [False, True]
    assert [period.is_over(slowing, seconds, 2) for seconds in (5, 6)] == [False, True]
    assert not period.is_over(steady, 99, 20)


def soaked(residual_mb, close_ms):
    result = evidence.evidence(6)
    result.soak = Soak(rounds=result.soak.rounds, residual_bytes=[size * MB for size in residual_mb])
    for step, ms in zip(result.soak.rounds, close_ms, strict=True):
        step.phases_ms["close"] = evidence.distribution(ms)
    analysis.record_soak_growth(result.soak)
    return analysis.find_inconclusive_reason(result, result.layouts[0], jobs_per_group=1000), result.soak


def test_a_soak_confirms_unless_something_keeps_growing():
    assert soaked([200, 400, 430, 410, 440], [20, 90, 20, 80, 30])[0] is None
    doubt, soak = soaked([200, 210, 220, 230, 240], [20] * 5)
    assert (doubt, soak.residual_growth_bytes_per_job > 0) == (None, True)
    assert "use up the margin" in soaked([200, 400, 900, 1400, 1900], [20] * 5)[0]
    assert "kept getting slower" in soaked([200] * 5, [20, 20, 40, 80, 160])[0]


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda result: setattr(result.layouts[0], "spread", 0.5), "noisy"),
        (lambda result: setattr(result.soak.rounds[2], "jobs_per_s", 6), "noisy"),
        (lambda result: setattr(result.soak.rounds[2], "missed", Miss.MARGIN), "lost the margin"),
        (lambda result: setattr(result.soak.rounds[0].cuts, "released", False), "did not give back"),
    ],
)
def test_a_noisy_or_failed_run_is_inconclusive(spoil, expected):
    spoil(result := evidence.evidence(6))
    assert expected in analysis.find_inconclusive_reason(result, result.layouts[0], 1000)


def test_another_program_s_load_spoils_a_search_that_it_could_have_misled():
    low, high = simulated(1, 1, cpu=1), simulated(4, 4)
    low.usage.cpu_of_others = 0.7
    assert analysis.describe_disturbance([low, high], high) is None
    assert "70%" in analysis.describe_disturbance([low, high, simulated(8, 4, missed=Miss.NO_GROWTH)], high)


def test_a_bottleneck_outside_is_a_ceiling_and_does_not_make_the_job_look_expensive():
    inside, outside = (evidence.evidence(3, bottleneck=cause).recommendation for cause in ("cpu", "site"))
    assert (inside.ceiling, inside.carried) == (None, 3)
    assert (outside.ceiling, outside.per_host, outside.carried) == (3, 3, 12)
    assert outside.failed_at == 5


def test_classes_together_fill_one_host_by_fractions_in_their_own_proportions():
    alone = {
        "light": evidence.evidence(8, rate=10).recommendation,
        "heavy": evidence.evidence(2, rate=1).recommendation,
    }
    rates = mixed_classes.compute_arrival_rates({"light": 0.9, "heavy": 0.1}, alone)
    assert rates["light"] / rates["heavy"] == pytest.approx(9)
    assert math.isclose(rates["light"] / 10 + rates["heavy"] / 1, 1)

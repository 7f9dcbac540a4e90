"""A whole measurement, with its clock, on a simulated host."""

import math
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from apps.capacity.evidence import Arrivals, Cause, Cuts, Evidence, Miss, Objectives
from apps.capacity.loadtest.aborts import Inconclusive
from apps.capacity.loadtest.step_statistics import find_missed_objective
from apps.capacity.measurement import durations, procedure
from apps.core.units import MB
from tests.apps.capacity.measurement.test_concurrency_search import MEMORY, host_of, simulated, site_of

NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)


class Simulation:
    """Replaces both the harness and the load generator. Each load advances a simulated clock."""

    def __init__(self, system, longest_s, holds_at):
        self._system, self._holds_at = system, holds_at
        self.longest_s, self.elapsed_s = longest_s, 0

    def wait(self, seconds):
        self.elapsed_s += seconds
        if self.elapsed_s > self.longest_s:
            raise Inconclusive("The time ran out.")

    def set_trial_limits(self, release, limits):
        self.wait(0.5)
        return [SimpleNamespace(ready_at=NOON, created_at=NOON)]

    def prepare_idle_host(self, limits):
        return SimpleNamespace(at_rest=SimpleNamespace(pss_bytes=200 * MB)), 1

    def run_one_job(self, trial):
        self.wait(held_s := self._system(1).mean_s())
        return SimpleNamespace(succeeded=True, held_s=held_s)

    def run_saturated(self, trial, allowed, job_s, period, objectives, stop_every):
        step = self._system(allowed.per_host)
        warm_s = job_s + step.mean_s() if period.warms_up and allowed.per_host > 1 else job_s / 2
        self.wait(0.5 + warm_s + max(period.min_s, period.min_cycles * step.mean_s()) + step.mean_s())
        step.per_group, step.missed = allowed.per_group, find_missed_objective(step, objectives)
        step.cuts = Cuts(cancelled=1, timed_out=1, close_ms=None, released=True) if stop_every else None
        return step

    def run_fixed_rate(self, streams, seconds):
        (stream,) = streams
        step = self._system(stream.allowed.per_host)
        self.wait(0.5 + seconds + step.mean_s())
        step.arrivals = Arrivals(rate=stream.rate, offered=9, started=9, completed=9, dropped=0)
        step.missed = Miss.P95 if step.concurrency > self._holds_at else None
        return [step]


class FakeWorkload:
    workload_class = SimpleNamespace(pool="context")
    reuses_contexts = False
    route = SimpleNamespace(max_jobs=None, max_starts_per_minute=None, proxy_address="")

    def __init__(self, identities):
        self.identities = range(identities)


@pytest.fixture
def measure(monkeypatch):
    def run(system, *, quick=True, identities=0, holds_at=math.inf):
        simulation = Simulation(system, durations.get_max_duration_s(quick=quick, timeout_s=30) - 8, holds_at)
        monkeypatch.setattr(procedure, "LoadGenerator", lambda *_: simulation)
        objectives = Objectives(p95_s=None, success_rate=0.99)
        result = Evidence(objectives=objectives, memory_bytes=MEMORY, emergency_memory=0.1)
        lengths = durations.QUICK if quick else durations.FULL
        procedure.MeasurementProcedure(
            simulation, FakeWorkload(identities), None, lengths, result, lambda _: None
        ).run()
        return result

    return run


@pytest.mark.parametrize("served_s", [1, 1.5, 2])
@pytest.mark.parametrize("at_once", [3, 8])
def test_a_quick_run_finds_a_small_site_s_limit_in_its_time_and_never_floods_it(measure, at_once, served_s):
    result = measure(site_of(at_once, served_s))
    assert result.recommendation.per_host == pytest.approx(at_once, abs=max(1, at_once / 4))
    assert (result.bottleneck.cause, result.recommendation.ceiling) == (Cause.SITE, result.recommendation.per_host)
    assert max(tried.concurrency for tried in result.steps) <= 4 * at_once
    assert len(result.layouts) == 2


@pytest.mark.parametrize("served_s", [2.5, 3, 4, 6, 9, 20])
@pytest.mark.parametrize("at_once", [2, 3, 5, 8, 20])
def test_a_quick_run_of_a_slow_job_is_right_or_says_that_it_is_not_done(measure, at_once, served_s):
    system = site_of(at_once, served_s)
    try:
        result = measure(system)
    except Inconclusive as reason:
        assert "time ran out" in str(reason)
        result = measure(system, quick=False)
    if result.bottleneck.cause == Cause.NONE:
        assert result.recommendation.per_host <= at_once + 1
        assert any("a higher limit may hold" in note for note in result.left_out)
    else:
        assert result.recommendation.per_host == pytest.approx(at_once, abs=max(1, at_once / 3))


@pytest.mark.parametrize("wait_s", [1, 2, 2.3, 3])
@pytest.mark.parametrize("cpu_s", [0.2, 0.28, 0.35])
def test_a_quick_run_of_a_page_that_mostly_waits_ends_with_a_limit(measure, cpu_s, wait_s):
    result = measure(host_of(2, cpu_s, wait_s))
    assert result.recommendation.per_host >= 8


def test_a_large_host_is_climbed_within_a_quick_run(measure):
    result = measure(host_of(64, 0.25, 0.1))
    assert result.bottleneck.cause == Cause.CPU
    assert result.recommendation.jobs_per_s >= 0.9 * 64 / 0.25


def test_a_moment_s_trouble_at_the_site_is_no_ceiling(measure):
    system, troubles = host_of(4, 0.25, 1), [{"failures": {"network": 2}, "error_codes": {"connection_reset": 2}}]

    def troubled(at):
        return system(at).model_copy(update=troubles.pop() if at == 4 and troubles else {})

    result = measure(troubled, quick=False)
    assert (troubles, result.recommendation.ceiling) == ([], None)
    assert result.recommendation.per_host == measure(system, quick=False).recommendation.per_host


def test_identities_that_other_hosts_hold_are_not_taken_for_a_full_cpu(measure):
    with pytest.raises(Inconclusive, match="hold the class's identities"):
        measure(lambda at: simulated(at, min(at, 4), cpu=0.08, busy=min(at, 4)), identities=20)


def test_a_limit_that_fails_at_a_fixed_rate_gives_way_to_a_lower_one(measure):
    result = measure(site_of(12, 1), quick=False, holds_at=10)
    assert [bool(tried.missed) for tried in result.fixed_rate][-2:] == [True, False]
    assert 8 <= result.recommendation.per_host <= 10 < result.recommendation.failed_at
    with pytest.raises(Inconclusive, match="At a fixed arrival rate"):
        measure(site_of(12, 1), quick=False, holds_at=0)


def test_a_limit_above_the_provisional_group_s_size_is_tried_in_one_browser_first(measure):
    result = measure(site_of(12, 1))
    limit = result.recommendation.per_host
    assert 8 < limit <= 16
    assert [layout.per_group for layout in result.layouts] == [limit, (limit + 1) // 2]
    assert result.recommendation.per_group == limit

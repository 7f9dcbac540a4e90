"""Measuring a class that reuses contexts, and comparing warm contexts for one that does not."""

from dataclasses import replace
from types import SimpleNamespace
from uuid import uuid4

import pytest

from apps.capacity import tasks
from apps.capacity.evidence import Miss, Objectives
from apps.capacity.loadtest import load_generator, step_statistics
from apps.capacity.loadtest.aborts import Inconclusive, Interrupted
from apps.capacity.loadtest.harness import TICK_S, TrialHarness
from apps.capacity.loadtest.load_generator import ArrivalStream, LoadGenerator, ObservationPeriod
from apps.capacity.loadtest.step_statistics import TrialRun
from apps.capacity.measurement import services as measurement_services
from apps.capacity.measurement.services import MeasurementRequest
from apps.capacity.models import Measurement
from apps.capacity.reports.html_export import render_measurement_html
from apps.capacity.schemas import serialize_measurement
from apps.core.errors import Invalid
from apps.fleet.limits import EffectiveLimit
from apps.jobs.scheduling.claims import claim_trial_job
from apps.jobs.trials import services as trials
from apps.jobspec.attempt import ReuseLimits
from tests.apps.capacity.loadtest.test_reservations import held
from tests.apps.capacity.support import default_class
from tests.apps.console.support import ConsoleClient, page_text
from tests.support.commands import command
from tests.support.factories.evidence import evidence, step
from tests.support.factories.records import PAGE, add_class, claim_all, finish

OBJECTIVES = Objectives(p95_s=None, success_rate=0.99)
COLD_S, WARM_S = 1.5, 0.02


class SimulatedHost:
    """Replaces the harness. Each slot's first job is cold, and far slower than its later ones."""

    def __init__(self, slots):
        self.now, self.unfinished_runs = 1.0, []
        self._free_at, self._used, self._ends = dict.fromkeys(range(slots), 0.0), set(), {}

    def submit_jobs(self, trial, due, **options):
        runs = [TrialRun(uuid4(), at) for at in due]
        self.unfinished_runs += runs
        return runs

    def tick(self, wait_s=TICK_S):
        self.now += max(wait_s, 0.001)
        for run in self.unfinished_runs:
            slot = min(self._free_at, key=self._free_at.get)
            if not run.started and (start := max(run.due, self._free_at[slot])) <= self.now:
                run.started, run.is_warm = start, slot in self._used
                self._free_at[slot] = self._ends[run.id] = start + (WARM_S if run.is_warm else COLD_S)
                self._used.add(slot)
            if run.started and self._ends[run.id] <= self.now:
                run.finished, run.state = self._ends[run.id], "succeeded"
        self.unfinished_runs = [run for run in self.unfinished_runs if not run.finished]

    def drain_jobs(self, watch=None):
        self.unfinished_runs = []


class WarmWorkload:
    reuses_contexts, identities = True, ()


def simulate(monkeypatch, slots):
    usage = step(slots, 1).usage
    sampler = SimpleNamespace(start_counters=lambda: None, get_usage=lambda: usage, min_available_bytes=0)
    monkeypatch.setattr(load_generator.LoadGenerator, "prepare_idle_host", lambda *_: (sampler, 1))
    monkeypatch.setattr(load_generator.LoadGenerator, "_check_margin", lambda *_: True)
    return LoadGenerator(SimulatedHost(slots), None, 0), WarmWorkload(), EffectiveLimit(slots, slots, slots)


@pytest.mark.parametrize("slots", [1, 4])
def test_a_step_observes_only_warm_jobs_and_keeps_every_slot_busy(monkeypatch, slots):
    generator, trial, allowed = simulate(monkeypatch, slots)
    result = generator.run_saturated(trial, allowed, COLD_S, ObservationPeriod(3, 3), OBJECTIVES)
    assert result.warm_jobs == result.completed
    assert result.jobs_per_s == pytest.approx(slots / WARM_S, rel=0.05)


def test_a_fixed_rate_starts_with_warm_contexts(monkeypatch):
    generator, trial, allowed = simulate(monkeypatch, 4)
    [result] = generator.run_fixed_rate([ArrivalStream(trial, allowed, 100, 3, OBJECTIVES)], 2)
    assert (result.completed, result.warm_jobs) == (200, 200)


@pytest.mark.parametrize(
    ("jobs", "excluded"),
    [
        ("warm stopped cold warm cold", [2]),
        ("cold stopped warm", []),
        ("warm stopped failed cold", []),
        ("cold stopped cold", []),
    ],
)
def test_the_soak_leaves_out_only_the_cold_starts_that_it_caused(jobs, excluded):
    runs = [
        TrialRun(
            uuid4(),
            at,
            stop_reason="cancelled" if kind == "stopped" else "",
            started=at,
            finished=at + 1,
            state={"stopped": "cancelled", "failed": "failed"}.get(kind, "succeeded"),
            is_warm=kind in ("warm", "stopped") and "warm" in jobs,
        )
        for at, kind in enumerate(jobs.split(), 1)
    ]
    step_statistics.exclude_cold_starts_after_stops(runs, 0, 100)
    assert [index for index, run in enumerate(runs) if run.is_excluded] == excluded


def test_only_the_comparison_s_trial_jobs_reuse_a_context(host):
    group = held(host)
    harness, trial = TrialHarness(group.reservation, 60), trials.build_workload(default_class())
    harness.tick(0)
    warm_trial = replace(trial, trial_reuse=ReuseLimits(max_jobs=9))
    runs = [harness.submit_jobs(workload, [harness.now])[0] for workload in (trial, warm_trial, warm_trial)]
    claims = {claim.lease.job_id: claim for claim in claim_all(group, claim_trial_job)}
    fresh, first, second = (claims[run.id] for run in runs)
    assert (fresh.spec.reuse, first.spec.reuse.limits.max_jobs, first.spec.reuse) == (None, 9, second.spec.reuse)
    finish(second, is_warm=True)
    harness.tick(0)
    assert [run.is_warm for run in runs] == [False, False, True]


@pytest.mark.parametrize(
    ("isolation", "others", "message"),
    [("warm", 0, "uses warm contexts already"), ("instance", 0, "never share a browser"), ("context", 1, "one class")],
)
def test_a_comparison_that_makes_no_sense_is_refused(admin, host, isolation, others, message):
    shop = add_class("shop", isolation=isolation, representative={"url": PAGE})
    request = MeasurementRequest(shop, together_with=[default_class()] * others, compare_warm=True)
    with pytest.raises(Invalid, match=message):
        measurement_services.propose(admin, request)


@pytest.fixture
def console(admin):
    return ConsoleClient(admin)


@pytest.fixture
def run_task(monkeypatch, console, host):
    """Start a measurement in the console, and run its task with a prepared search and warm step."""

    def run(warm_step, inconclusive=""):
        def search(procedure):
            found = evidence(6, begun=procedure._evidence)
            for name in type(found).model_fields.keys() - ({"recommendation"} if inconclusive else set()):
                setattr(procedure._evidence, name, getattr(found, name))
            if inconclusive:
                raise Inconclusive(inconclusive)

        def run_saturated(generator, trial, allowed, *_):
            return warm_step(allowed.per_host) if trial.reuses_contexts else step(allowed.per_host, 10)

        monkeypatch.setattr(tasks.MeasurementProcedure, "run", search)
        monkeypatch.setattr(LoadGenerator, "run_saturated", run_saturated)
        monkeypatch.setattr(TrialHarness, "set_trial_limits", lambda *_: [])
        asked = console.fill(default_class(), "measure", length="quick", compare_warm="on")
        assert "3 minutes at most" in page_text(asked) and "some trial jobs reuse browser contexts" in page_text(asked)
        assert console.send(asked).status_code == 302
        tasks.run_measurement(Measurement.objects.get().pk)
        return Measurement.objects.get()

    return run


def test_the_gain_is_reported_everywhere_and_changes_no_recommendation(run_task, console):
    measurement = run_task(lambda at: step(at, 25, warm_jobs=375))
    report = serialize_measurement(measurement)
    assert (report["compare_warm"], report["recommended_limit"]) == (True, 6)
    assert report["recommendation"]["jobs_per_s"] == 12
    assert [report["warm_comparison"][side]["concurrency"] for side in ("fresh", "warm")] == [6, 6]
    assert "Throughput 10.00 jobs/s 25.00 jobs/s +150%" in page_text(console.open(measurement))
    assert "+150%" in render_measurement_html(measurement)
    assert "+150%" in command("measurement", "show", measurement.pk)


def test_a_warm_step_that_fails_is_reported_and_the_limit_stands(run_task, console):
    measurement = run_task(lambda at: step(at, 0, missed=Miss.MARGIN))
    assert measurement.recommended_limit == 6
    assert "The step with warm contexts lost the margin of memory." in page_text(console.open(measurement))


def test_an_interrupted_comparison_loses_no_evidence(run_task):
    def interrupt(at):
        raise Interrupted("The host was short of memory.")

    measurement = run_task(interrupt)
    assert (measurement.recommended_limit, measurement.evidence.warm_comparison) == (6, None)
    assert "Warm contexts were not compared. The host was short of memory." in measurement.evidence.left_out


def test_an_inconclusive_measurement_still_compares_and_stays_inconclusive(run_task):
    measurement = run_task(lambda at: step(at, 25), inconclusive="It was too noisy.")
    assert (measurement.state, measurement.progress) == ("inconclusive", "It was too noisy.")
    assert measurement.evidence.warm_comparison.warm.jobs_per_s == 25

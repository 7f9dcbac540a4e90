"""How trial jobs with the warning `not_settled` are counted and reported."""

from uuid import uuid4

import pytest

from apps.capacity.evidence import Miss, Objectives
from apps.capacity.loadtest import step_statistics
from apps.capacity.loadtest.harness import TrialHarness
from apps.capacity.loadtest.load_generator import choose_forced_timeout_s
from apps.capacity.loadtest.solo_run import run_alone
from apps.capacity.loadtest.step_statistics import TrialRun
from apps.capacity.measurement import services as measurement_services
from apps.capacity.models import Measurement
from apps.core.failures import ErrorKind, Failure
from apps.fleet.limits import EffectiveLimit
from apps.jobs.scheduling.claims import claim_trial_job
from apps.jobs.trials import services as trials
from apps.jobspec.outcome import JobWarning
from apps.policies.models import WorkloadClass
from tests.apps.capacity.loadtest.test_reservations import held
from tests.apps.capacity.support import default_class
from tests.support.commands import command
from tests.support.factories import evidence
from tests.support.factories.records import PAGE, Api, finish

SETTLED = {"warnings": [JobWarning("resource_failed", "An image is missing.")]}
UNSETTLED = {"warnings": [JobWarning("not_settled", "A fetch was still open.")]}
FAILED = {"failure": Failure(ErrorKind.APPLICATION, "http_error", "It returned 500.")}


class ScriptedHost:
    """Runs trial jobs through the real queue and harness, and ends each with the next of the given outcomes."""

    def __init__(self, host, outcomes):
        WorkloadClass.objects.update(representative={"url": PAGE})
        self.group, self.outcomes = held(host), list(outcomes)
        self.harness, self.trial = TrialHarness(self.group.reservation, 60), trials.build_workload(default_class())
        self.harness.tick(0)

    def run_one_job(self, trial):
        [run] = self.harness.submit_jobs(trial, [self.harness.now])
        finish(claim_trial_job(self.group), **self.outcomes.pop(0))
        self.harness.tick(0)
        return run

    def run_step(self):
        since, runs = self.harness.now, [self.run_one_job(self.trial) for _ in list(self.outcomes)]
        usage = evidence.step(1, 1).usage
        return step_statistics.build_step(runs, since, self.harness.now, EffectiveLimit(1, 1, 1), 1, usage)


@pytest.mark.parametrize(
    ("alone", "settles"),
    [([SETTLED], True), ([UNSETTLED, SETTLED], True), ([FAILED], True), ([UNSETTLED, UNSETTLED], False)],
)
def test_an_unsettled_job_fails_a_step_unless_the_job_does_not_settle_alone(host, alone, settles):
    scripted = ScriptedHost(host, [*alone, SETTLED, UNSETTLED, UNSETTLED, UNSETTLED])
    assert run_alone(scripted.harness, scripted, scripted.trial).settles == settles
    step = scripted.run_step()
    missed = step_statistics.find_missed_objective(step, Objectives(p95_s=None, success_rate=0.99))
    if settles:
        assert (step.completed, step.failures, step.error_codes) == (1, {"application": 3}, {"not_settled": 3})
        assert missed == Miss.SUCCESS_RATE
    else:
        assert (step.completed, step.failures, missed) == (4, {}, None)


def test_a_job_with_not_settled_in_fail_on_is_never_excused(host):
    failed = {"failure": Failure(ErrorKind.APPLICATION, "not_settled", "A fetch was still open."), **UNSETTLED}
    scripted = ScriptedHost(host, [failed])
    solo = run_alone(scripted.harness, scripted, scripted.trial)
    assert (solo.last.succeeded, solo.last.error_code, scripted.harness.never_settling) == (False, "not_settled", set())


def test_a_job_that_is_meant_to_time_out_gets_less_time_after_one_has_succeeded():
    def ended(stop_reason, state):
        return TrialRun(uuid4(), 0, stop_reason=stop_reason, state=state)

    earlier = [ended("", "succeeded"), ended("cancelled", "succeeded"), ended("timeout", "failed")]
    assert choose_forced_timeout_s(4, earlier) == 2
    assert choose_forced_timeout_s(4, [*earlier, ended("timeout", "succeeded")]) == 0.5


def test_the_report_says_why_they_count_as_failed(host):
    measurement = evidence.begun(default_class(), host)
    result = evidence.evidence(6, begun=measurement.evidence)
    result.steps[-1].failures, result.steps[-1].error_codes = {"application": 7}, {"not_settled": 7}
    measurement_services.conclude(measurement, result)
    report = " ".join(command("measurement", "show", str(measurement.pk)).split())
    assert "7 of the jobs ended before the page had settled" in report
    assert "the same job settles when it runs alone" in report and "Step of 9: 7 jobs." in report


def test_evidence_from_before_settling_still_opens(admin, host):
    measurement = evidence.begun(default_class(), host)
    document = evidence.evidence(6).model_dump(mode="json", exclude={"settles_alone"})
    Measurement.objects.update(document=document)
    assert Api(admin).call("GET", f"measurements/{measurement.pk}").json()["settles_alone"] is None

from apps.capacity.loadtest.harness import TrialHarness
from apps.core.failures import ErrorKind, Failure
from apps.jobs.scheduling.claims import claim_trial_job
from apps.jobs.trials import services as trials
from apps.policies.models import WorkloadClass
from tests.apps.capacity.loadtest.test_reservations import held
from tests.apps.capacity.support import default_class
from tests.support.factories.records import PAGE, claim_all, finish


def test_a_tick_reads_the_state_times_and_error_of_each_trial_job(host):
    WorkloadClass.objects.update(representative={"url": PAGE})
    group = held(host, at_once=3)
    harness = TrialHarness(group.reservation, 60)
    harness.tick(0)
    runs = {run.id: run for run in harness.submit_jobs(trials.build_workload(default_class()), [harness.now] * 4)}
    first, second, third = claim_all(group, claim_trial_job)
    job = finish(first, timings_ms={"work": 7})
    finish(second, failure=Failure(ErrorKind.APPLICATION, "http_error", "It returned 500."))
    harness.tick(0)

    succeeded, failed, running = (runs.pop(claim.lease.job_id) for claim in (first, second, third))
    [queued] = runs.values()
    assert (succeeded.succeeded, succeeded.error_kind, succeeded.timings_ms["work"]) == (True, "", 7)
    assert (succeeded.started, succeeded.finished) == (
        job.attempts.get().started_at.timestamp(),
        job.finished_at.timestamp(),
    )
    assert (failed.state, failed.error_kind, failed.error_code) == ("failed", "application", "http_error")
    assert running.started and not running.finished
    assert (queued.started, queued.timings_ms, queued.traffic) == (None, {}, {})
    assert {run.id for run in harness.unfinished_runs} == {running.id, queued.id}

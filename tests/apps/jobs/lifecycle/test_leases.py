"""Each invariant about leases and final states, and an attempt to break it."""

from datetime import timedelta
from functools import partial

import pytest
from django.core.files.storage import default_storage
from django.db import IntegrityError, transaction
from django.db.models.functions import Now

from apps.core.failures import ErrorKind, Failure
from apps.core.models import Event
from apps.egress.traffic import Traffic
from apps.fleet import groups
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.lifecycle import attempt_finish, leases
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import JOB_LIFECYCLE, Attempt, ContextState, Job, JobState, Lease
from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.outcome import AttemptOutcome, Capture
from tests.support.factories.records import add_group, add_host, ask_for_group, finish, submit
from tests.support.racing import race

PICTURE = Capture("screenshot.png", "image/png", b"picture", is_output=True)
LOST = Failure(ErrorKind.INFRASTRUCTURE, "browser_lost", "The browser died.")
POSTS = "<form method=post action=https://site.example/buy></form><script>document.forms[0].submit()</script>"
CLICK = [{"do": "click", "selector": "#pay"}]


def lapse():
    Lease.objects.update(expires_at=Now())


def state_of(job):
    job.refresh_from_db()
    return job.state, job.error and job.error["code"]


def kinds(job):
    return list(Event.objects.filter(subject=job.pk).order_by("pk").values_list("kind", flat=True))


def test_a_success_keeps_exactly_what_the_page_gave(group):
    submit()
    result = {"z": "a\0b", "a": "\ud800", "big": 10**30}
    job = finish(claim_job(group), result=result, captures=[PICTURE], timings_ms={"work": 5})
    assert list(job.result.items()) == list(result.items())
    with artifact_storage.open_file(job.artifacts.get()) as stored:
        assert stored.read() == b"picture"
    assert set(job.attempts.get().timings_ms) == {"queued", "work"}
    assert kinds(job) == ["job.queued", "job.running", "job.succeeded"]
    assert not leases.holding_slots().exists()


def test_a_final_state_is_never_left(admin, group):
    submit()
    claimed = claim_job(group)
    job = finish(claimed)
    assert not attempt_finish.finish(claimed, AttemptOutcome(failure=LOST), [])
    job_transitions.cancel(admin, job)
    assert not any(JOB_LIFECYCLE.move(job, state) for state in JobState)
    assert (state_of(job), kinds(job)[2:]) == (("succeeded", None), ["job.succeeded"])
    with pytest.raises(IntegrityError, match="job_finished_when_final"), transaction.atomic():
        Job.objects.update(state=JobState.QUEUED)


def test_the_database_refuses_a_second_lease_on_a_job(group):
    submit()
    first = claim_job(group).lease
    second = Attempt.objects.create(
        job=first.job,
        number=2,
        host=group.host,
        group=group,
        release=group.release,
        route=first.attempt.route,
        assignment={},
    )
    with pytest.raises(IntegrityError, match="one_lease_per_job"), transaction.atomic():
        Lease.objects.create(attempt=second, job=first.job, group=group, expires_at=Now(), deadline_at=Now())


def test_a_lapsed_lease_writes_nothing_even_before_it_is_fenced(group):
    job = submit()
    claimed = claim_job(group)
    lapse()
    assert leases.renew({claimed.lease.pk: ContextState.ACTIVE}) == {}
    outcome = AttemptOutcome(result={"late": True}, captures=[PICTURE])
    assert not attempt_finish.finish(claimed, outcome, artifact_storage.save_files(claimed.lease.attempt, outcome))
    assert (state_of(job), job.result, job.artifacts.count()) == (("running", None), None, 0)


def test_a_renewal_stops_at_the_jobs_deadline(group):
    submit()
    lease = claim_job(group).lease
    assert leases.renew({lease.pk: ContextState.ACTIVE})[lease.pk].remaining_s == leases.DURATION.total_seconds()
    Lease.objects.update(deadline_at=Now())
    assert leases.renew({lease.pk: ContextState.ACTIVE})[lease.pk].remaining_s <= 0
    assert leases.renew({lease.pk: ContextState.ACTIVE}) == {}


def test_fencing_frees_the_job_but_not_the_slot_until_the_browser_is_dead(admin):
    small = add_host("small", limit=1)
    frozen, beside, elsewhere = add_group(small), add_group(small), add_group(add_host("two"))
    job = submit()
    stale = claim_job(frozen)
    attempt_finish.fence_expired_leases()
    assert state_of(job) == ("running", None)

    (orphan,) = artifact_storage.save_files(stale.lease.attempt, AttemptOutcome(captures=[PICTURE]))
    lapse()
    attempt_finish.fence_expired_leases()
    Job.objects.update(due_at=Now())
    assert claim_job(beside) is None
    retried = claim_job(elsewhere)
    assert not attempt_finish.finish(stale, AttemptOutcome(result={"by": "stale"}), [orphan])
    assert finish(retried, result={"by": "retry"}, captures=[PICTURE]).result == {"by": "retry"}

    submit()
    assert claim_job(beside) is None
    attempt_finish.close_group(frozen, "worker_silent")
    assert claim_job(beside)
    artifact_storage.delete_stray_files()
    assert (default_storage.exists(orphan.key), default_storage.exists(job.artifacts.get().key)) == (False, True)


def test_a_context_that_did_not_close_keeps_its_slot_and_its_artifacts(group):
    submit()
    claimed = claim_job(group)
    job = finish(claimed, closed=False, captures=[PICTURE])
    attempt_finish.release_slots(group, [claimed.lease.pk])
    assert (job.state, leases.holding_slots().count()) == ("succeeded", 1)
    attempt_finish.close_group(group)
    artifact_storage.delete_stray_files()
    assert leases.holding_slots().count() == 0
    assert default_storage.exists(job.artifacts.get().key)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("queued", None)),
        ({"steps": CLICK}, ("failed", "outcome_unknown")),
        ({"steps": CLICK, "repeatable": True}, ("queued", None)),
        ({"html": POSTS}, ("failed", "outcome_unknown")),
        ({"html": "<script src=a.js>", "assets": {"a.js": "Jy8vYS5leGFtcGxlJw=="}}, ("failed", "outcome_unknown")),
        ({"html": "<img src=https://site.example/logo.png>"}, ("queued", None)),
        ({"html": "<svg xmlns='http://www.w3.org/2000/svg' onload='draw()'>"}, ("queued", None)),
    ],
)
def test_a_lost_job_runs_again_only_if_that_is_safe(group, fields, expected):
    job = submit(**fields)
    claim_job(group)
    attempt_finish.close_group(group, "worker_died")
    assert state_of(job) == expected


@pytest.mark.parametrize(("connections", "expected"), [(0, ("queued", None)), (1, ("failed", "outcome_unknown"))])
def test_a_submitted_document_that_reached_a_site_may_have_acted(group, connections, expected):
    submit(html=POSTS)
    assert state_of(finish(claim_job(group), failure=LOST, traffic=Traffic(connected=connections))) == expected


def test_attempts_are_bounded_and_only_the_last_leaves_files(group):
    job = submit()
    for _ in range(3):
        Job.objects.update(due_at=Now())
        finish(claim_job(group), failure=LOST, captures=[Capture("failure.png", "image/png", b"x")])
    artifact_storage.delete_stray_files()
    assert (state_of(job), job.attempts.count()) == (("failed", "browser_lost"), 3)
    folder, _, name = job.artifacts.get(purpose="diagnostic").key.partition("/")
    assert [file for file in default_storage.listdir(folder)[1] if job.pk.hex in file] == [name]


def test_retries_are_bounded_by_age_and_a_job_that_ran_is_never_called_expired(group):
    submit()
    too_old = finish(claim_job(group), failure=LOST)
    Attempt.objects.update(finished_at=Now() - timedelta(hours=1))
    Job.objects.update(due_at=Now())
    assert state_of(finish(claim_job(group), failure=LOST)) == ("failed", "browser_lost")
    assert too_old.attempts.count() == 2

    submit()
    never_restarted = finish(claim_job(group), failure=LOST)
    Job.objects.update(start_by=Now())
    job_transitions.expire_overdue()
    assert state_of(never_restarted) == ("failed", "browser_lost")


def test_a_context_goes_from_pending_to_closed_and_no_slot_returns_before(group):
    submit()
    claimed = claim_job(group)
    seen = [Lease.objects.get().context]
    for state in (ContextState.STARTING, ContextState.ACTIVE, ContextState.ACTIVE):
        leases.renew({claimed.lease.pk: state})
        seen.append(Lease.objects.get().context)
    finish(claimed, closed=False)
    leases.renew({claimed.lease.pk: ContextState.ACTIVE})
    seen.append(Lease.objects.get().context)
    with pytest.raises(IntegrityError, match="slot_returns_with_its_context_closed"), transaction.atomic():
        Lease.objects.update(released_at=Now())
    for _ in range(2):
        attempt_finish.close_group(group)
    assert [*seen, Lease.objects.get().context] == ["pending", "starting", "active", "active", "closing", "closed"]
    assert Event.objects.filter(kind__in=["group.closed", "lease.released"]).count() == 2


def test_a_cancelled_or_expired_job_never_runs(admin, group):
    cancelled, expired = submit(), submit()
    job_transitions.cancel(admin, cancelled)
    Job.objects.filter(pk=expired.pk).update(start_by=Now())
    job_transitions.expire_overdue()
    assert claim_job(group) is None
    assert (state_of(cancelled), state_of(expired)) == (("cancelled", "cancelled"), ("expired", "expired"))


def test_cancelling_a_running_job_is_a_request_that_ends_its_retries(admin, group):
    job = submit()
    claimed = claim_job(group)
    job_transitions.cancel(admin, job)
    assert state_of(job) == ("running", None)
    assert leases.renew({claimed.lease.pk: ContextState.ACTIVE})[claimed.lease.pk].cancel_requested
    assert state_of(finish(claimed, failure=LOST)) == ("cancelled", "cancelled")


@pytest.mark.django_db(transaction=True)
def test_a_job_that_is_finished_fenced_and_cancelled_at_once_ends_once(admin, host):
    for _ in range(10):
        group, job = add_group(host), submit()
        calls = (
            partial(attempt_finish.finish, claim_job(group), AttemptOutcome(), []),
            partial(attempt_finish.close_group, group),
            partial(job_transitions.cancel, admin, job),
        )
        assert not any(isinstance(answer, Exception) for answer in race(*calls))
        endings = [kind for kind in kinds(job) if kind in ("job.succeeded", "job.cancelled", "job.failed")]
        assert endings == [f"job.{state_of(job)[0]}"]


def test_a_groups_message_that_arrives_twice_has_one_owner(host, group):
    pending = ask_for_group(host)
    assert [groups.start(pending, (pid, 0)) for pid in (1, 2)] == [True, False]
    pending.refresh_from_db()
    assert pending.pids == {"worker": 1}

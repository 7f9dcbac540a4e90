"""Reserving a host, running trial jobs on it, and returning it to service."""

from datetime import timedelta
from functools import partial

import pytest
from django.core.files.storage import default_storage
from django.db.models.functions import Now
from django.utils import timezone

from apps.core import errors
from apps.egress.traffic import Traffic
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Group, Host, Reservation
from apps.identities.models import Identity
from apps.jobs import controls, reaper, retention, route_stats
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.models import Attempt, Job, JobInput, Lease, RecurringJob
from apps.jobs.recurring import fire_due
from apps.jobs.scheduling.claims import claim_job, claim_trial_job
from apps.jobs.trials import reservations
from apps.jobs.trials import services as trials
from apps.jobspec.outcome import Capture
from apps.policies import profile_approvals, releases
from apps.policies.models import Release, Route, WorkloadClass
from tests.apps.capacity.support import default_class, logged, queue_jobs
from tests.apps.configuration.support import save
from tests.support.factories.records import (
    PAGE,
    Api,
    add_class,
    add_group,
    add_host,
    add_user,
    claim_all,
    finish,
    submit,
    waits_for,
)
from tests.support.racing import race


def reserve(host, expected_s=120):
    return reservations.reserve(default_class().owner, host, Release.objects.default(), "a test", expected_s)


def held(host, at_once=6, release=None):
    """Reserve and hold the host, and return one of the trial's groups."""
    reservation = reserve(host)
    assert reservations.hold_when_idle(reservation, 120) == 0
    limits = {default_class().pk: EffectiveLimit(at_once, at_once, at_once)}
    reservations.set_trial_limits(reservation, release or Release.objects.default(), limits)
    return add_group(host, reservation=reservation, release=release)


def rehearse(group, count=1, identity=None):
    WorkloadClass.objects.update(representative={"url": PAGE})
    turn = trials.TrialJobSpec(timezone.now() - timedelta(seconds=1), 600, 30, identity)
    return trials.submit_reserved(group.reservation, trials.build_workload(default_class()), [turn] * count)


def later(seconds):
    return (timezone.now() + timedelta(seconds=seconds)).isoformat()


def test_the_only_host_finishes_what_it_has_accepted_before_it_is_held(host):
    group = add_group(host)
    jobs = queue_jobs(6)
    running, reservation = claim_all(group), reserve(host)
    for left in range(6, 0, -1):
        assert reservations.hold_when_idle(reservation, 120) == left
        finish(running.pop())
        running += claim_all(group)
    assert (reservations.hold_when_idle(reservation, 120), Reservation.objects.get().state) == (0, "held")
    assert Job.objects.filter(state="succeeded").count() == len(jobs)


def test_new_work_is_told_how_long_the_pause_will_last(admin, host):
    reservation, api = reserve(host, 3000), Api(admin)
    for expected_s in (3000, 9000):
        assert reservations.renew(reservation, expected_s)
        answer = api.call("POST", "jobs", {"url": PAGE})
        assert (answer.status_code, answer.json()["code"]) == (503, "admission_paused")
        assert expected_s - 240 < int(answer["Retry-After"]) <= expected_s
        assert f"about {answer['Retry-After']} s more, for a test" in answer.json()["detail"]
    reservations.renew(reservation, -10)
    assert api.call("POST", "jobs", {"url": PAGE})["Retry-After"] == "5"
    reservations.end(reservation, "done")
    assert api.call("POST", "jobs", {"url": PAGE}).status_code == 202


def test_with_another_host_it_waits_only_for_the_jobs_that_it_runs(host):
    group, other = add_group(host), add_group(add_host("other"))
    queue_jobs(1)
    running, reservation = claim_job(group), reserve(host)
    queue_jobs(3)
    assert (claim_job(group), reservations.hold_when_idle(reservation, 120)) == (None, 1)
    finish(running)
    assert (reservations.hold_when_idle(reservation, 120), len(claim_all(other))) == (0, 3)


def test_it_still_takes_the_class_that_the_other_host_cannot_run(host):
    add_class("special")
    add_host("other", dedicated_to="special")
    group = add_group(host)
    special, plain = submit("special"), submit()
    reserve(host)
    assert [claimed.lease.job for claimed in claim_all(group)] == [plain]
    assert (waits_for(special), submit("special").state) == ("slot", "queued")
    with pytest.raises(errors.AdmissionPaused):
        submit()


def test_a_job_for_later_holds_it_up_only_if_it_would_expire_meanwhile(host):
    submit(not_before=later(1000), start_within_s=500)
    reservation = reserve(host, 2000)
    assert reservations.hold_when_idle(reservation, 2000) == 1
    assert reservations.hold_when_idle(reservation, 1200) == 0
    with pytest.raises(errors.AdmissionPaused):
        submit(not_before=later(1000))
    assert waits_for(submit(not_before=later(2100))) == "schedule"


def test_a_recurring_job_waits_out_the_trial_and_runs_in_no_group_meanwhile(admin, host):
    group, of_trial = add_group(host), held(host)
    save(admin, "recurring_jobs", "report", **{"class": "default", "cron": "0 9 29 2 *", "job": {"url": PAGE}})
    RecurringJob.objects.update(next_at=Now())
    assert fire_due()
    job = Job.objects.get()
    assert (waits_for(job), claim_job(group), claim_job(of_trial), claim_trial_job(of_trial)) == (
        "pause",
        None,
        None,
        None,
    )
    reservations.end(of_trial.reservation, "done")
    assert claim_job(group).lease.job == job


def test_trial_jobs_run_only_in_the_trials_groups_and_within_its_limit(host):
    group, elsewhere, of_trial = add_group(host), add_group(add_host("other")), held(host, at_once=6)
    rehearse(of_trial, 8)
    assert [take(candidate) for candidate in (group, elsewhere) for take in (claim_job, claim_trial_job)] == [None] * 4
    assert len(claim_all(of_trial, claim_trial_job)) == 6


def test_a_lapse_returns_the_host_and_stops_the_trial(host):
    group, of_trial = add_group(host), held(host, at_once=1)
    rehearse(of_trial, 2)
    running = claim_trial_job(of_trial)
    reaper.end_overdue()
    assert reservations.renew(of_trial.reservation, 60)
    Reservation.objects.update(lapses_at=Now())
    assert not reservations.renew(of_trial.reservation, 60)
    reaper.end_overdue()
    reaper.end_overdue()
    assert logged("host.returned") == [{"purpose": "a test", "why": "lapsed"}]
    assert sorted(Job.objects.exclude(cancel_requested_at=None).values_list("state", flat=True)) == [
        "cancelled",
        "running",
    ]
    assert Group.objects.get(pk=of_trial.pk).state == "draining"
    queue_jobs(4)
    assert len(claim_all(group)) == 3
    finish(running)
    assert len(claim_all(group)) == 1


def test_jobs_that_are_sent_after_the_end_do_not_stay_queued(host):
    of_trial = held(host)
    reservations.end(of_trial.reservation, "cancelled")
    rehearse(of_trial, 2)
    assert list(Job.objects.values_list("state", flat=True)) == ["cancelled"] * 2


@pytest.mark.django_db(transaction=True)
def test_of_two_reservations_that_race_one_is_refused(host):
    outcomes = race(partial(reserve, host), partial(reserve, host))
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["Conflict", "Reservation"]


def test_trial_jobs_ignore_pauses_and_ceilings_but_not_a_shortage(admin, host):
    of_trial = held(host)
    rehearse(of_trial, 3)
    for target in (host, default_class()):
        controls.apply(admin, target, controls.Control.PAUSE)
    Route.objects.update(max_jobs=1)
    Host.objects.update(shortage="memory")
    assert claim_trial_job(of_trial) is None
    Host.objects.update(shortage="")
    assert len(claim_all(of_trial, claim_trial_job)) == 3


def test_a_trial_job_needs_a_profile_that_is_approved_on_the_active_release(admin, host):
    candidate = releases.register("157.0.1", "digest-of-157", "A test image")
    of_trial = held(host, release=candidate)
    rehearse(of_trial, 2)
    assert claim_trial_job(of_trial).lease.attempt.release == candidate
    profile_approvals.revoke(admin, profile_approvals.in_force().get())
    assert claim_trial_job(of_trial) is None
    assert Job.objects.get(state="failed").error_code == "profile_not_approved"
    with pytest.raises(trials.CannotRunTrial, match="profile_not_approved"):
        rehearse(of_trial)


def test_an_identity_has_one_lease_among_trial_jobs_and_others(host):
    shop = Identity.objects.create(name="shop", workload_class=default_class())
    elsewhere, of_trial = add_group(add_host("other")), held(host)
    rehearse(of_trial, 2, shop)
    first = submit(identity="shop")
    assert waits_for(first) == "slot"
    running, second = claim_job(elsewhere), submit(identity="shop")
    assert claim_trial_job(of_trial) is None
    finish(running)
    assert len(claim_all(of_trial, claim_trial_job)) == 1
    assert (claim_job(elsewhere), waits_for(second)) == (None, "identity")
    Lease.objects.filter(ended_at=None).update(expires_at=Now())
    attempt_finish.fence_expired_leases()
    assert (claim_job(elsewhere).lease.job, logged("identity.overrun")) == (second, [])


def test_trial_jobs_feed_no_forecast_and_no_figure_of_the_route(host):
    of_trial = held(host)
    rehearse(of_trial, 6)
    for claimed in claim_all(of_trial, claim_trial_job):
        finish(claimed, traffic=Traffic(connected=1))
    Attempt.objects.update(started_at=Now() - timedelta(minutes=10))
    reservations.end(of_trial.reservation, "done")
    assert route_stats.get_by_window(Route.objects.get())["hour"] == route_stats.RouteStats()
    assert len(queue_jobs(10, start_within_s=1)) == 10


def test_what_trial_jobs_stored_is_removed_once_the_trial_has_ended(host):
    picture = [Capture("output.png", "image/png", b"private")]
    submit()
    kept = finish(claim_job(add_group(host)), captures=picture)
    of_trial = held(host)
    rehearse(of_trial)
    job = finish(claim_trial_job(of_trial), captures=picture, result={"text": "private"})
    keys = [stored.artifacts.get().key for stored in (kept, job)]
    retention.discard_trials()
    assert [default_storage.exists(key) for key in keys] == [True, True]
    reservations.end(of_trial.reservation, "done")
    retention.discard_trials()
    job.refresh_from_db()
    assert [default_storage.exists(key) for key in keys] == [True, False]
    assert (job.result, job.artifacts.count(), JobInput.objects.get().job) == (None, 0, kept)


def test_the_fleet_is_not_ready_while_every_host_is_reserved(client, host):
    add_group(host)
    reservation = reserve(host)
    answer = client.get("/readyz")
    assert (answer.status_code, answer.json()["detail"]) == (503, "Every host is reserved for trial jobs.")
    other = add_host("other")
    add_group(other)
    assert client.get("/readyz").status_code == 200
    reserve(other)
    reservations.end(reservation, "done")
    assert client.get("/readyz").status_code == 200


def test_an_operator_who_reserves_a_host_sees_nothing_of_the_class_s_job(host):
    operator = add_user("on-call", "operator")
    reservation = reservations.reserve(operator, host, Release.objects.default(), "a test", 120)
    (job,) = rehearse(add_group(host, reservation=reservation))
    assert Api(operator).call("GET", f"jobs/{job.pk}/input").status_code == 403
    assert Api(default_class().owner).call("GET", f"jobs/{job.pk}/input").status_code == 200

"""Refusals under load, pacing, pauses, and trial jobs."""

from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
from django.db.models import F
from django.utils import timezone

from apps.core import errors
from apps.fleet import readiness
from apps.fleet.models import Group, Host
from apps.identities.models import Identity
from apps.jobs.admission import refusal_cache
from apps.jobs.models import Attempt, Job
from apps.jobs.scheduling.claims import StartTooSoon, claim_job, claim_trial_job
from apps.jobs.trials import services as trials
from apps.policies.models import Route, WorkloadClass
from tests.support.factories.records import Api, add_class, add_group, add_host, finish, submit, waits_for


def measured(group, seconds, workload_class="default"):
    """Run ten jobs, and record that each held its slot for that many seconds."""
    for _ in range(10):
        submit(workload_class)
        finish(claim_job(group))
    Attempt.objects.filter(counts_for__name=workload_class).update(
        started_at=F("finished_at") - timedelta(seconds=seconds)
    )


def accepted_until_refused(**fields):
    for count in range(200):
        try:
            submit(**fields)
        except errors.CannotStartInTime as refusal:
            return count, refusal.retry_after_s
    return None


def test_a_job_that_cannot_start_in_time_is_refused_with_the_time_after_which_it_could(group):
    measured(group, 2)  # four slots, so two jobs a second
    # Four go to the free slots, and 90% of ten seconds drains 18 more before the last one's turn.
    assert accepted_until_refused(start_within_s=10) == (23, 1)
    for _ in range(40):
        submit()
    assert accepted_until_refused(start_within_s=10) == (0, 21)
    assert submit(start_within_s=10, not_before=(timezone.now() + timedelta(hours=1)).isoformat())


def test_under_overload_a_refusal_is_repeated_for_a_moment_to_jobs_like_it(
    group, monkeypatch, django_assert_num_queries
):
    now = [0.0]
    monkeypatch.setattr(refusal_cache, "time", SimpleNamespace(monotonic=lambda: now[0]))
    measured(group, 2)
    for _ in range(refusal_cache.MIN_STREAK):
        refused = accepted_until_refused(start_within_s=10)
    assert submit(start_within_s=60)
    Job.objects.filter(state="queued").update(state="cancelled", finished_at=timezone.now())
    with django_assert_num_queries(2):  # the user and the class
        assert accepted_until_refused(start_within_s=10) == refused == (0, 1)
    now[0] += refusal_cache.MAX_TTL_S
    assert accepted_until_refused(start_within_s=10) == (23, 1)


def test_with_nothing_measured_or_no_host_up_nothing_is_refused_for_time(group):
    assert accepted_until_refused(start_within_s=0.1) is None
    Job.objects.update(state="cancelled", finished_at=timezone.now())
    measured(group, 60)
    Host.objects.update(state="stopped")
    assert accepted_until_refused(start_within_s=1) is None


def test_one_slow_job_refuses_nothing(group):
    submit()
    slow = finish(claim_job(group))
    Attempt.objects.update(started_at=F("finished_at") - timedelta(seconds=600))
    assert [submit(start_within_s=100) for _ in range(20)]
    for _ in range(4):
        finish(claim_job(group))
    Attempt.objects.exclude(job=slow).update(started_at=F("finished_at") - timedelta(seconds=1))
    assert submit(start_within_s=10)


def test_jobs_that_have_not_ended_yet_show_that_the_class_is_slow(group):
    for _ in range(4):
        submit()
        claim_job(group)
    Attempt.objects.update(started_at=F("started_at") - timedelta(seconds=40))
    assert accepted_until_refused(start_within_s=5)[0] == 1


def test_the_forecast_follows_more_hosts_a_routes_ceiling_and_other_classes(host, group):
    def room():
        Job.objects.filter(state="queued").update(state="cancelled", finished_at=timezone.now())
        return accepted_until_refused(start_within_s=10)[0]

    measured(group, 2)
    add_class("rival", weight=3)
    for _ in range(4):
        submit("rival")
        claim_job(group)
    assert room() == 5  # one slot of the four is its share
    add_host("two")
    assert room() == 23
    Route.objects.update(max_starts_per_minute=19)  # of which 14 are used
    assert room() == 8
    Route.objects.update(max_starts_per_minute=None)
    Host.objects.update(start_interval_s=4)
    assert room() == 5


def test_one_identitys_backlog_refuses_only_that_identity(group):
    Identity.objects.create(name="shop", workload_class=WorkloadClass.objects.get())
    measured(group, 2)
    assert accepted_until_refused(identity="shop", start_within_s=10)[0] == 5
    for _ in range(100):
        submit(identity="shop")
    assert submit(start_within_s=1)


def test_a_full_queue_asks_for_as_long_as_it_takes_to_have_room(group):
    measured(group, 40)
    WorkloadClass.objects.update(queue_max_jobs=2)
    submit(), submit()
    with pytest.raises(errors.QueueFull) as refusal:
        submit()
    assert refusal.value.retry_after_s == 10


@pytest.mark.parametrize(("mode", "starts"), [("paused", False), ("draining", True)])
def test_a_class_that_is_not_serving_takes_no_new_job(admin, group, mode, starts):
    job = submit(key="k")
    WorkloadClass.objects.update(mode=mode)
    response = Api(admin).call("POST", "jobs", {"html": "<p>"})
    assert (response.status_code, response.json()["code"], response["Retry-After"]) == (503, "admission_paused", "30")
    assert (submit(key="k"), waits_for(job)) == (job, "slot" if starts else "pause")
    assert bool(claim_job(group)) == starts


@pytest.mark.parametrize(
    ("change", "reason", "obstacle"),
    [
        ({"mode": "paused"}, "pause", "paused"),
        ({"shortage": "memory"}, "host", "short of memory"),
        ({"state": "starting"}, "host", "No host is ready"),
    ],
)
def test_a_host_that_starts_nothing_still_takes_jobs_and_says_why_they_wait(group, change, reason, obstacle):
    assert readiness.get_fleet_problem() is None
    Host.objects.update(**change)
    assert (waits_for(submit()), claim_job(group)) == (reason, None)
    assert obstacle in readiness.get_fleet_problem()


def test_low_disk_stops_admission_once_every_host_has_it(host):
    Host.objects.update(shortage="disk")
    with pytest.raises(errors.Unavailable, match="disk"):
        submit()
    add_host("two")
    assert submit()


def test_a_retired_host_is_not_eligible_and_a_paused_group_takes_nothing(host, group):
    submit()
    Group.objects.update(mode="paused")
    assert claim_job(group) is None
    Host.objects.update(mode="retired")
    with pytest.raises(errors.NoEligibleHost):
        submit()


def test_starts_are_spaced_across_a_hosts_groups(host, group):
    Host.objects.update(start_interval_s=600)
    other = add_group(host)
    submit(), submit()
    assert claim_job(group)
    with pytest.raises(StartTooSoon) as early:
        claim_job(other)
    assert 0 < early.value.wait_s <= 600
    Attempt.objects.update(started_at=F("started_at") - timedelta(seconds=600))
    assert claim_job(other)


def test_a_trial_job_runs_on_its_own_host_through_pauses_but_not_through_a_shortage(admin, host, group):
    elsewhere = add_group(add_host("two"))
    trial = trials.submit_startup_job(host, WorkloadClass.objects.get())
    assert [
        take(claimer) for take, claimer in ((claim_job, group), (claim_job, elsewhere), (claim_trial_job, elsewhere))
    ] == [None] * 3
    WorkloadClass.objects.update(mode="paused")
    Host.objects.update(mode="paused", state="starting", shortage="memory")
    assert claim_trial_job(group) is None
    Host.objects.update(shortage="")
    assert [finish(claimed) for claimed in iter(partial(claim_trial_job, group), None)] == [trial]
    assert Attempt.objects.get().counts_for is None
    assert Api(admin).call("GET", "jobs").json()["results"] == []

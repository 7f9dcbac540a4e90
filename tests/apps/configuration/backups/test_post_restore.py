"""Tests of the cleanup after a restore, run directly on a live system's rows."""

from datetime import timedelta

import pytest
from django.db.models.functions import Now
from django.utils import timezone

from apps.configuration.backups import post_restore
from apps.core.models import EventReader, Unread
from apps.fleet import hosts, limits_in_force
from apps.fleet.models import Group, Host, Reservation
from apps.identities.models import StoredSession
from apps.jobs import recurring
from apps.jobs.admission import manual_retry
from apps.jobs.lifecycle import leases
from apps.jobs.models import Job, RecurringJob
from apps.notifications import deliveries
from apps.notifications.models import Subscription
from apps.notifications.queue import backlog, dispatch
from apps.policies.models import WorkloadClass
from tests.apps.configuration.backups.support import add_identity
from tests.apps.notifications.support import HOOK, happen, save, subscribe
from tests.support.factories import evidence, rollouts
from tests.support.factories.records import PAGE, add_group, add_host, claim_all, submit

ACTING = {"steps": [{"do": "click", "selector": "#buy"}]}


@pytest.fixture
def jobs(admin, host):
    add_identity(admin, "busy")
    add_identity(admin, "idle")
    subscribe(events=["alert.*", "job.*"])
    happen()
    save("recurring_jobs", "hourly", **{"class": "default", "cron": "0 * * * *", "job": {"url": PAGE}})
    RecurringJob.objects.update(next_at=Now())
    running = {
        "running": submit(identity="busy", webhook=HOOK),
        "running, acts": submit(**ACTING),
        "running, repeatable": submit(**ACTING, repeatable=True),
    }
    assert len([claim for group in (add_group(host), add_group(host)) for claim in claim_all(group)]) == 3
    tomorrow = (timezone.now() + timedelta(days=1)).isoformat()
    return running | {
        "queued": submit(webhook=HOOK),
        "queued, acts": submit(**ACTING),
        "tomorrow, acts": submit(**ACTING, not_before=tomorrow),
    }


def get_outcomes(jobs):
    return {name: (now := Job.objects.get(pk=job.pk)).error_code or now.state for name, job in jobs.items()}


def test_taking_over_goes_on_with_all_that_cannot_act_twice(admin, jobs):
    result = post_restore.clean_up(admin, takes_over=True)
    assert get_outcomes(jobs) == dict.fromkeys(jobs, "queued") | dict.fromkeys(
        ["running, acts", "queued, acts"], "outcome_unknown"
    )
    assert (result.running_jobs, result.queued_jobs, result.outcome_unknown_jobs) == (3, 4, 2)
    assert dict(StoredSession.objects.values_list("identity__name", "state")) == {"busy": "uncertain", "idle": "saved"}
    assert backlog.get_waiting().count() == 1
    dispatch.dispatch_events()
    assert backlog.get_waiting().filter(kind="job.failed").count() == 2
    assert recurring.fire_due()


def test_taking_over_does_not_act_again_at_a_time_that_the_old_system_may_have_fired(admin, host):
    acts = {"url": PAGE, **ACTING}
    for name, job in {"acts": acts, "later": acts, "looks": {"url": PAGE}, "safe": acts | {"repeatable": True}}.items():
        save("recurring_jobs", name, **{"class": "default", "cron": "0 0 29 2 *", "job": job})
    RecurringJob.objects.exclude(name="later").update(next_at=Now() - timedelta(hours=1))
    assert post_restore.clean_up(admin, takes_over=True).skipped_recurring_jobs == ["acts"]
    while recurring.fire_due():
        pass
    assert sorted(Job.objects.values_list("recurring_job__name", flat=True)) == ["looks", "safe"]
    assert RecurringJob.objects.get(name="acts").next_at == RecurringJob.objects.get(name="later").next_at


def test_a_copy_does_nothing_by_itself_and_loses_nothing(admin, jobs):
    result = post_restore.clean_up(admin, takes_over=False)
    assert get_outcomes(jobs) == dict.fromkeys(jobs, "restored") | dict.fromkeys(
        ["running, acts", "queued, acts"], "outcome_unknown"
    )
    assert (result.disabled_recurring_jobs, result.disabled_subscriptions) == (["hourly"], ["ops"])
    dispatch.dispatch_events()
    happen()
    assert not backlog.get_waiting().exists()
    assert not recurring.fire_due()
    assert not Unread.objects.filter(reader=EventReader.SIGNALS, event__kind="job.failed").exists()

    assert manual_retry.retry(admin, jobs["queued"].pk).is_new
    assert save("recurring_jobs", "hourly", enabled=True).next_at
    save("subscriptions", "ops", enabled=True)
    assert deliveries.resend_all(admin, Subscription.objects.get()) == (result.given_up_deliveries, 0) != (0, 0)


def test_nothing_of_the_old_fleet_is_live_or_can_be_killed_or_swept(admin, host, jobs):
    default = WorkloadClass.objects.get()
    Group.objects.filter(pk=add_group(host).pk).update(state="closed", reason="host_retired")
    comparison = rollouts.comparing(rollouts.candidate("157.0.1", other := add_host("two")), default)[0]
    measurement = evidence.begun(default, add_host("three"))
    post_restore.clean_up(admin, takes_over=True)
    assert not hosts.live().exists()
    assert list(Host.objects.values_list("state", "processes").distinct()) == [("stopped", [])]
    assert list(Group.objects.values_list("state", "processes", "folder").distinct()) == [("closed", [], "")]
    assert not leases.holding_slots().exists()
    assert {reservation.state for reservation in Reservation.objects.all()} == {"ended"}
    for trial in (comparison, measurement):
        trial.refresh_from_db()
        assert trial.state == "inconclusive"
    assert add_host(other.name).pk == other.pk, "its name is free, though the recorded agent still runs"


def test_an_approved_limit_holds_on_a_new_host_of_the_same_shape(admin, host):
    default = WorkloadClass.objects.get()
    evidence.approved(default, host, limit=7)
    before = limits_in_force.load(host.region_id).get_configured_limit(host, default.pk)
    post_restore.clean_up(admin, takes_over=False)
    assert limits_in_force.load(host.region_id).get_configured_limit(add_host("new"), default.pk) == before
    assert before.basis == "approved"

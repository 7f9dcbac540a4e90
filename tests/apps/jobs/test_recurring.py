"""Firing recurring jobs."""

import json
from datetime import timedelta
from functools import partial
from zoneinfo import ZoneInfo

import pytest
from django.db.models.functions import Now
from django.utils import timezone

from apps.configuration.policy_file import export as policy_export
from apps.core.models import Event
from apps.jobs import controls
from apps.jobs.controls import Control
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Job, RecurringJob
from apps.jobs.recurring import fire_due
from tests.apps.configuration.support import apply, faults, save
from tests.apps.console.support import ConsoleClient, page_text
from tests.support.factories.records import PAGE, Api, add_class, add_user
from tests.support.racing import race

YEARLY = "0 9 29 2 *"


@pytest.fixture
def owner(host):
    owner = add_user("owner")
    add_class("shop", owner="owner")
    return owner


def schedule(user, **fields):
    return save(user, "recurring_jobs", "report", **{"class": "shop", "cron": YEARLY, "job": {"url": PAGE}} | fields)


def make_due(ago=timedelta(seconds=1)):
    RecurringJob.objects.update(next_at=Now() - ago)


def fire():
    make_due()
    assert fire_due()
    return [
        (outcome["identity"], outcome["outcome"], outcome["code"])
        for outcome in RecurringJob.objects.get().last_outcomes
    ]


def test_it_fires_when_due_in_the_name_of_the_owner_and_missed_times_come_to_one(admin, owner):
    row = schedule(admin, cron="0 9 * * *", timezone="Asia/Tokyo")
    assert f"{row.next_at.astimezone(ZoneInfo('Asia/Tokyo')):%H:%M}" == "09:00"
    assert not fire_due()
    make_due(timedelta(days=30))
    assert [fire_due(), fire_due()] == [True, False]
    job = Job.objects.get()
    assert (job.submitter, job.recurring_job, job.input.work["url"]) == (owner, row, PAGE)
    row.refresh_from_db()
    assert row.last_at <= timezone.now() < row.next_at


@pytest.mark.django_db(transaction=True)
def test_hosts_that_race_each_other_and_an_edit_fire_once(admin, owner):
    schedule(owner)
    for turn in range(1, 6):
        make_due()
        report = {"name": "report", "job": {"url": f"{PAGE}/{turn}"}}
        edit = json.dumps({"classes": [{"name": "shop", "weight": turn + 1}], "recurring_jobs": [report]})
        *fired, edited = race(fire_due, fire_due, fire_due, partial(apply, admin, edit))
        assert (sorted(fired), len(edited), fire_due()) == ([False, False, True], 2, False)
        assert Job.objects.count() == Event.objects.filter(kind="recurring_job.fired").count() == turn
        job_transitions.cancel(admin, Job.objects.get(state="queued"))


def test_a_firing_is_skipped_for_each_identity_whose_last_job_is_open(owner):
    schedule(owner, each_identity=True)
    assert fire() == [(None, "refused", "no_identities")]
    for name in "ab":
        save(owner, "identities", name, **{"class": "shop"})
    assert fire() == [("a", "queued", None), ("b", "queued", None)]
    job_transitions.cancel(owner, Job.objects.get(identity__name="b"))
    assert fire() == [("a", "skipped", None), ("b", "queued", None)]
    waiting = Job.objects.get(identity__name="a")
    assert Event.objects.get(kind="recurring_job.skipped").data == {"identity": "a", "open_job": str(waiting.pk)}
    schedule(owner, each_identity=False)
    assert fire() == [(None, "skipped", None)]


def test_one_refusal_leaves_the_other_jobs_of_the_firing(owner):
    save(owner, "classes", "shop", queue={"max_jobs": 1})
    for name in "ab":
        save(owner, "identities", name, **{"class": "shop"})
    row = schedule(owner, each_identity=True)
    assert fire() == [("a", "queued", None), ("b", "refused", "queue_full")]
    job_transitions.cancel(owner, Job.objects.get())
    assert fire() == [("b", "queued", None), ("a", "refused", "queue_full")]
    job_transitions.cancel(owner, Job.objects.get(state="queued"))
    controls.apply(owner, row.workload_class, Control.PAUSE)
    assert {code for _, _, code in fire()} == {"admission_paused"}
    assert not fire_due()


def test_only_the_owner_sees_the_job_and_the_words_of_its_refusal(owner, settings):
    settings.WHITENOISE_AUTOREFRESH = True
    row = schedule(owner, job={"url": "http://10.9.8.7/", "headers": {"X-Key": "hunter2"}})
    assert fire() == [(None, "refused", "destination_denied")]
    for user, sees in ((owner, True), (add_user("viewer", "viewer"), False)):
        api, page = Api(user), page_text(ConsoleClient(user).open(row))
        bodies = [api.call("GET", f"recurring-jobs{suffix}").text for suffix in ("", "/report", "/report/status")]
        for text in (page, *bodies, json.dumps(policy_export.get_policy(user))):
            assert ("10.9.8.7" in text, "hunter2" in text) == (sees, False)
        assert "destination_denied" in page
    assert "10.9.8.7" not in json.dumps(list(Event.objects.values_list("data")))


def test_only_a_change_of_its_times_moves_the_next_firing(owner):
    schedule(owner)
    make_due()
    assert schedule(owner, job={"url": f"{PAGE}/2"}).next_at < timezone.now()
    assert schedule(owner, enabled=False).next_at is None
    assert not fire_due()
    assert schedule(owner, enabled=True).next_at > timezone.now()


def test_its_export_applies_without_a_change_and_deleting_it_keeps_its_jobs(admin, owner):
    job = {"url": PAGE, "headers": {"X-Key": "hunter2"}, "steps": [{"do": "evaluate", "script": "`${1}`"}]}
    schedule(owner, cron="*/5  * * * *", job=job)
    assert not [
        change for change in apply(admin, policy_export.to_yaml(policy_export.get_policy(admin))) if change.changed
    ]
    fire()
    assert Job.objects.get().input.work["headers"] == job["headers"]
    api = Api(owner)
    assert [listed["recurring_job"] for listed in api.call("GET", "jobs?recurring_job=report").json()["results"]] == [
        "report"
    ]
    assert api.call("DELETE", "recurring-jobs/report").status_code == 204
    assert Job.objects.get().recurring_job is None


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"name": "new", "class": "shop", "job": {"url": PAGE}}, "cron: This field is required"),
        ({"name": "new", "class": "shop", "cron": YEARLY}, "job: This field is required"),
        ({"cron": "0 25 * * *"}, "cron: Bad hour"),
        ({"cron": None}, "cron: "),
        ({"timezone": "Madrid"}, "Did you mean Europe/Madrid"),
        ({"class": "default"}, "never changes"),
        ({"job": {"ulr": PAGE}}, "job.ulr: Unknown field"),
        ({"job": {"url": PAGE, "class": "default"}}, "job.class"),
        ({"job": {"url": PAGE, "identity": "nobody"}}, "job.identity: There is no identity"),
        ({"job": {"url": PAGE, "identity": "a"}, "each_identity": True}, "one or the other"),
    ],
)
def test_bad_entries_are_refused_at_their_place(owner, fields, fault):
    schedule(owner)
    assert fault in faults(owner, json.dumps({"recurring_jobs": [{"name": "report"} | fields]}))[0]

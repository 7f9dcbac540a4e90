"""Admitting, storing, showing and exporting a job's `auth` and `origins`."""

import pytest
from django.db.models.functions import Now

from apps.configuration.policy_file import export as policy_export
from apps.core.errors import Invalid
from apps.core.models import Event
from apps.jobs.models import Job, RecurringJob
from apps.jobs.recurring import fire_due
from apps.jobs.scheduling.claims import claim_job
from apps.jobs.trials import services as trials
from apps.policies.models import WorkloadClass
from tests.apps.configuration.support import apply, get_entry, refusal, save
from tests.support.factories.records import PAGE, Api

AUTH = {"username": "ada", "password": "hunter2"}
IMAGES = "https://images.example"


@pytest.fixture
def api(admin, host):
    return Api(admin)


def test_the_password_reaches_the_worker_and_is_not_shown(api, group):
    job = api.call("POST", "jobs", {"html": "<p>", "auth": AUTH, "origins": ["Images.Example:443/"]}).json()
    shown = api.call("GET", f"jobs/{job['id']}/input").json()
    assert (shown["auth"], shown["origins"]) == ({"username": "ada", "password": "***"}, [IMAGES])
    spec = claim_job(group).spec
    assert (spec.work.auth.password, "hunter2" in repr(spec)) == ("hunter2", False)


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"html": "<p>", "headers": {"X-Key": "hunter2"}}, "origins", "`headers` would be sent nowhere"),
        ({"html": "<p>", "auth": AUTH}, "origins", "`auth` would be sent nowhere"),
        ({"params": {}, "auth": AUTH, "origins": [IMAGES]}, "params", "`auth` or `origins`"),
        ({"url": PAGE, "auth": {"username": "ada"}}, "auth", "exactly one of `password`, `secret`"),
        ({"url": PAGE, "auth": AUTH | {"username": "ada:hunter2"}}, "auth.username", "colon"),
        ({"url": PAGE, "auth": AUTH | {"password": "hunter2\n"}}, "auth.password", "line break"),
        ({"url": PAGE, "auth": {"username": "ada", "secret": "web"}}, "identity", "needs the identity"),
        ({"url": PAGE, "origins": [f"{IMAGES}/logos"]}, "origins[0]", "without a path"),
        ({"url": PAGE, "origins": ["https://ada:hunter2@images.example"]}, "origins[0]", "credentials"),
        ({"url": PAGE, "origins": ["https://*.example"]}, "origins[0]", "Wildcards"),
        ({"url": PAGE, "origins": [IMAGES, "http://127.0.0.1:1"]}, "origins[1]", "127.0.0.1"),
    ],
)
def test_credentials_that_cannot_be_used_are_refused(api, fields, field, words):
    response = api.call("POST", "jobs", fields)
    assert (response.json()["field"], words in response.text, "hunter2" in response.text) == (field, True, False)


def test_a_missing_secret_is_refused(admin, api):
    save(admin, "identities", "ada", **{"class": "default"})
    response = api.call("POST", "jobs", {"url": PAGE, "identity": "ada", "auth": {"username": "a", "secret": "web"}})
    assert (response.json()["field"], "no secret named 'web'" in response.text) == ("auth.secret", True)


def test_policy_masks_the_password_and_keeps_it_for_the_same_origins(admin):
    text = 'classes: [{name: c, representative: {url: a.example, auth: {username: ada, password: "${PW}"}}}]'
    apply(admin, text, {"PW": "hunter2"})
    assert "hunter2" not in policy_export.to_yaml(policy_export.get_policy(admin))
    assert "hunter2" not in str(list(Event.objects.values()))
    masked = get_entry("classes", "c")["representative"]
    assert save(admin, "classes", "c", representative=masked | {"output": "pdf"}).representative["auth"] == AUTH
    for change in ({"url": "b.example"}, {"origins": [IMAGES]}):
        assert "auth.password" in refusal(Invalid, admin, "classes", "c", representative=masked | change)


def test_stored_jobs_whose_headers_go_nowhere_still_run_and_export(admin, host):
    old = {"html": "<p>", "headers": {"X-Key": "hunter2"}}
    assert "origins" in refusal(Invalid, admin, "classes", "default", representative=old)
    save(admin, "recurring_jobs", "report", **{"class": "default", "cron": "0 0 1 1 *", "job": {"url": PAGE}})
    RecurringJob.objects.update(job=old, next_at=Now())
    WorkloadClass.objects.update(representative=old)
    assert (bool(fire_due()), Job.objects.filter(recurring_job__name="report").count()) == (True, 1)
    assert trials.build_workload(WorkloadClass.objects.get()).submission.request.headers == old["headers"]
    exported = policy_export.to_yaml(policy_export.get_policy(admin))
    assert not [change for change in apply(admin, exported.encode()) if change.changed]

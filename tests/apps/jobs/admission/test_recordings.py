"""Submitting an export of Chrome's Recorder as a job."""

import json

from django.db.models.functions import Now

from apps.configuration.policy_file import export as policy_export
from apps.core.models import Event
from apps.jobs.models import JobInput, RecurringJob
from apps.jobs.recurring import fire_due
from apps.jobs.scheduling.claims import claim_job
from apps.jobs.trials import services as trials
from apps.policies.models import WorkloadClass
from tests.apps.configuration.support import apply, save
from tests.support.factories.recordings import change, down, export, navigate, on, viewport
from tests.support.factories.records import PAGE, Api

TYPED = "hunter2"
JOURNEY = export(
    viewport(800, 600), navigate(PAGE), change(TYPED, "#p"), change("on", "#box"), down("y"), on("click", "a")
)


def test_the_file_itself_is_posted_and_reaches_a_worker(admin, group):
    api = Api(admin)
    job = api.call("POST", "jobs", JOURNEY).json()
    shown = api.call("GET", f"jobs/{job['id']}/input").json()
    assert shown["recording"]["steps"][2]["value"] == "***"
    assert JobInput.objects.get().acts
    assert claim_job(group).spec.work.recording.steps[2].value == TYPED


def test_its_urls_and_secrets_are_checked_at_admission(admin, host, site):
    api = Api(admin)
    denied = api.call("POST", "jobs", export(navigate(PAGE), navigate(site.url()))).json()
    assert (denied["code"], denied["field"]) == ("destination_denied", "recording.steps[1].url")
    assert api.call("POST", "jobs", JOURNEY | {"secrets": {"3": "password"}}).json()["field"] == "identity"


def test_the_file_itself_is_a_representative_and_a_recurring_job_that_export_keeps(admin, host):
    save(admin, "classes", "shop", representative=JOURNEY, safe_to_rehearse=True)
    save(admin, "recurring_jobs", "order", **{"class": "shop", "cron": "0 9 29 2 *", "job": JOURNEY})
    exported = policy_export.to_yaml(policy_export.get_policy(admin))
    assert TYPED not in exported + json.dumps(list(Event.objects.values()), default=str)
    apply(admin, exported)

    rehearsed = trials.build_workload(WorkloadClass.objects.get(name="shop")).submission.work()
    RecurringJob.objects.update(next_at=Now())
    assert fire_due()
    assert JobInput.objects.get().work == rehearsed
    assert [step.get("value") or step.get("key") for step in rehearsed["recording"]["steps"][2:5]] == [TYPED, "on", "y"]

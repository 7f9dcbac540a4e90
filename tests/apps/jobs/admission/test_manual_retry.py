"""Retrying a failed or expired job on a user's request."""

import base64
import io
import json
from datetime import timedelta
from functools import partial
from uuid import uuid4

import pytest
from django.db.models.functions import Now

from apps.core.errors import ConfirmationRequired, Conflict, Forbidden, Invalid, Refusal
from apps.core.failures import ErrorKind, Failure
from apps.core.models import Event
from apps.jobs import retention
from apps.jobs.admission import batches
from apps.jobs.admission.manual_retry import retry
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Job
from apps.jobs.scheduling.claims import claim_job
from apps.jobs.trials import services as trials
from tests.apps.configuration.support import save
from tests.apps.console.support import ConsoleClient, page_text
from tests.support.commands import command
from tests.support.factories.records import Api, add_user, finish, submit
from tests.support.racing import race

HTTP_ERROR = Failure(ErrorKind.APPLICATION, "http_error", "It answered 500.")
LOST = Failure(ErrorKind.INFRASTRUCTURE, "browser_lost", "It died.")
CLICK = [{"do": "click", "selector": "#pay"}]


@pytest.fixture
def failed(group):
    def run(failure=HTTP_ERROR, acted=False, **job):
        submit(**job)
        return finish(claim_job(group), failure=failure, acted=acted)

    return run


def test_a_retry_has_the_same_input_and_submitter_under_todays_policy(admin, failed):
    author, operator = add_user("author", submits_to=["default"]), add_user("operator", "operator")
    save(admin, "identities", "shop", **{"class": "default"})
    assets = {"img/a.png": base64.b64encode(b"\0\xff").decode()}
    job = failed(user=author, key="k", html="<p>é", assets=assets, identity="shop", output="pdf", repeatable=True)
    chosen = failed(timeout_s=7)
    save(admin, "classes", "default", timeout_s=90)

    api = Api(operator)
    response = api.call("POST", f"jobs/{job.pk}/retry?reason=fixed")
    again = Job.objects.get(pk=response.json()["id"])
    assert (response.status_code, response.json()["retry_of"]) == (202, str(job.pk))
    assert (again.submitter, again.identity.name, again.repeatable, again.timeout_s) == (author, "shop", True, 90)
    assert (again.input.work, bytes(again.input.html)) == (job.input.work, "<p>é".encode())
    assert again.input.read_assets() == {"img/a.png": b"\0\xff"}
    assert Job.objects.get(pk=retry(admin, chosen.pk).job_id).timeout_s == 7

    old = api.call("GET", f"jobs/{job.pk}").json()
    assert (old["state"], old["retried_as"]) == ("failed", str(again.pk))
    assert api.call("POST", f"jobs/{job.pk}/retry").json()["id"] == str(again.pk)
    assert api.call("GET", f"jobs/{again.pk}/input").status_code == 403
    event = Event.objects.get(kind="job.retried", subject=job.pk)
    assert (event.actor, event.data) == ("operator", {"retried_as": str(again.pk), "reason": "fixed"})


@pytest.mark.django_db(transaction=True)
def test_many_at_once_make_one_retry(admin, failed):
    done = race(*[partial(retry, admin, failed().pk)] * 5)
    assert (len({result.job_id for result in done}), sum(result.is_new for result in done), Job.objects.count()) == (
        1,
        1,
        2,
    )


def test_what_may_have_acted_needs_confirmation(admin, failed):
    unknown, clicked = failed(LOST, acted=True, steps=CLICK), failed(acted=True, steps=CLICK)
    repeatable, never_ran = failed(acted=True, steps=CLICK, repeatable=True), submit(steps=CLICK)
    Job.objects.filter(pk=never_ran.pk).update(start_by=Now())
    job_transitions.expire_overdue()
    assert unknown.error_code == "outcome_unknown"
    for job in (unknown, clicked):
        with pytest.raises(ConfirmationRequired):
            retry(admin, job.pk)
    assert "?confirm=true" in Api(admin).call("POST", f"jobs/{unknown.pk}/retry").json()["detail"]
    assert Api(admin).call("POST", f"jobs/{unknown.pk}/retry?confirm=true").status_code == 202
    assert "runs again" in command("retry", clicked.pk, "--yes")
    assert retry(admin, repeatable.pk).is_new
    assert retry(admin, never_ran.pk).is_new


def test_the_console_asks_before_it_repeats_what_may_have_acted(admin, host, failed, settings):
    settings.WHITENOISE_AUTOREFRESH = True
    job, console = failed(acted=True, steps=CLICK), ConsoleClient(admin)
    assert console.fill(job, "retry").status_code == 400
    assert "Retry of" in page_text(console.get(console.fill(job, "retry", confirmed="on").url))
    assert "Retried as" in page_text(console.open(job))
    assert "A trial job" in page_text(console.open(trials.submit_startup_job(host, job.workload_class)))


def test_what_cannot_run_again_says_why(admin, host, failed):
    old = failed()
    Job.objects.update(finished_at=Now() - timedelta(days=31))
    retention.sweep()
    queued, cancelled, trial = submit(), submit(), trials.submit_startup_job(host, old.workload_class)
    job_transitions.cancel(admin, cancelled)
    job_transitions.fail_queued(trial, HTTP_ERROR)
    for job, why in ((old, "retention"), (queued, "queued"), (cancelled, "cancelled"), (trial, "trial")):
        with pytest.raises(Conflict, match=why):
            retry(admin, job.pk)


def test_admission_checks_the_retry_again_without_showing_operators_its_input(admin, failed):
    author, operator = add_user("author", submits_to=["default"]), add_user("operator", "operator")
    save(admin, "routes", "default", allow_private=["10.9.8.7"])
    job = failed(user=author, url="http://10.9.8.7/")
    save(admin, "routes", "default", allow_private=[])
    for user, sees in ((author, True), (operator, False)):
        refusal = Api(user).call("POST", f"jobs/{job.pk}/retry")
        assert (refusal.json()["code"], "10.9.8.7" in refusal.text) == ("destination_denied", sees)
    author.grants.all().delete()
    with pytest.raises(Forbidden, match="author may not submit"):
        retry(admin, job.pk)


def test_the_command_has_a_line_for_each_job_that_it_chose(failed):
    old, other, plain, risky = failed(), failed(LOST, acted=True), failed(), failed(steps=CLICK)
    Job.objects.filter(pk=old.pk).update(finished_at=Now() - timedelta(hours=2))
    chosen = ("retry", "--class", "default", "--code", "http_error", "--since", "1h")
    for flags, message, made in ((["--dry-run"], "would run again", 0), ([], "runs again as", 1)):
        out = io.StringIO()
        with pytest.raises(Refusal, match="1 of 2"):
            command(*chosen, *flags, out=out)
        first, second = out.getvalue().splitlines()
        assert first.startswith(f"{plain.pk} {message}")
        assert second.startswith(f"{risky.pk} refused, confirmation_required")
        assert Job.objects.count() - 4 == Event.objects.filter(kind="job.retried").count() == made
    results = json.loads(command("retry", "--class", "default", "--yes", "--json"))["results"]
    assert [result["retry_of"] for result in results] == [str(job.pk) for job in (old, other, risky)]
    assert "already" in command("retry", plain.pk)
    assert command(*chosen).startswith("No failed")
    for wrong in ([], [plain.pk, "--class", "default"], ["--class", "default", "--since", "5"], ["--code", "x"]):
        with pytest.raises(Invalid):
            command("retry", *wrong)


def test_many_over_rest_page_past_refusals_and_are_only_the_callers_own(failed, monkeypatch):
    monkeypatch.setattr(batches, "MAX_JOBS", 2)
    author = add_user("author", submits_to=["default"])
    others, own = failed(), [failed(user=author, steps=steps) for steps in (CLICK, [], [])]
    send = partial(Api(author).call, "POST", "jobs/retry")
    assert send({"ids": [str(own[1].pk)], "dry_run": True}).json()["results"] == [
        {"retry_of": str(own[1].pk), "status": 202}
    ]
    first = send({"class": "default"}).json()
    second = send({"class": "default", "after": first["after"]}).json()
    results = first["results"] + second["results"]
    assert [(result["retry_of"], result["status"]) for result in results] == [
        (str(job.pk), status) for job, status in zip(own, (409, 202, 202), strict=True)
    ]
    assert (results[1]["job"]["retry_of"], second["after"]) == (str(own[1].pk), None)
    by_id = send({"ids": [str(job_id) for job_id in (others.pk, own[1].pk)]}).json()["results"]
    assert [result["status"] for result in by_id] == [403, 200]
    assert send({"ids": [str(uuid4())]}).json()["results"][0]["status"] == 404
    for wrong in ({}, {"ids": ["x"]}, {"ids": [], "class": "default"}, {"class": "default", "code": "\0"}):
        assert send(wrong).status_code == 400

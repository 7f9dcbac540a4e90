"""A job that succeeds with part of its page missing says so in the API, in webhooks and in the console."""

import pytest

from apps.console.pages.jobs import explanations
from apps.core.failures import ErrorKind, Failure
from apps.jobs import warning_codes
from apps.jobs.models import IS_INCOMPLETE, Job, RecurringJob
from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.outcome import JobWarning
from apps.notifications.models import Delivery
from apps.notifications.queue import dispatch
from tests.apps.console.support import PNG, ConsoleClient, page_text, run_job
from tests.apps.jobs.test_query_scaling import MANY, analyze, multiply, rows_read
from tests.apps.notifications.support import HOOK
from tests.support.factories.records import PAGE, Api, add_user, finish

MESSAGE = 'telltale <b>é</b>\r\nSet-Cookie: a=b "code":"denied"'
UNSETTLED = Failure(ErrorKind.APPLICATION, "not_settled", "A fetch was still open.")


def run_with(group, *codes, failure=None, **job):
    warnings = [JobWarning(code, MESSAGE) for code in codes]
    return run_job(group, outcome={"captures": [PNG], "warnings": warnings, "failure": failure}, **job)


@pytest.mark.parametrize("code", ["not_settled", "resource_failed", "denied", "content_clipped", "page_truncated"])
def test_the_job_its_download_and_its_webhook_say_so(admin, group, code):
    api, job = Api(admin), run_with(group, "dialog", code, code, webhook=HOOK)
    assert api.call("GET", f"jobs/{job.pk}").json()["incomplete"] is True

    headers = api.call("GET", f"jobs/{job.pk}/artifacts/{PNG.name}").headers
    assert (headers["Loadline-Job"], headers["Loadline-Incomplete"]) == (str(job.pk), "true")
    assert headers["Loadline-Warnings"] == f"dialog, {code}"

    dispatch.dispatch_events()
    payload = Delivery.objects.get().payload
    assert (payload["data"]["incomplete"], payload["data"]["warnings"]) == (True, ["dialog", code])
    assert payload["text"].endswith(f"succeeded, but its result may be incomplete. Warnings: dialog, {code}.")
    assert "telltale" not in f"{payload} {headers}"


def test_other_warnings_and_failed_jobs_are_not_called_incomplete(admin, group):
    api = Api(admin)
    others = [run_with(group), run_with(group, "dialog", webhook=HOOK), run_with(group, "denied", failure=UNSETTLED)]
    incomplete = run_with(group, "not_settled")

    def listed(query):
        return {job["id"]: job["incomplete"] for job in api.call("GET", f"jobs?{query}").json()["results"]}

    assert listed("incomplete=true") == {str(incomplete.pk): True}
    assert listed("incomplete=false") == {str(job.pk): False for job in others}
    assert api.call("GET", "jobs?incomplete=yes").status_code == 400
    assert api.call("GET", f"jobs/{others[1].pk}/artifacts/{PNG.name}")["Loadline-Incomplete"] == "false"
    dispatch.dispatch_events()
    assert Delivery.objects.get().payload["text"].endswith("of default succeeded.")


def test_a_batch_that_is_sent_again_says_which_jobs_are_incomplete(admin, group):
    def send():
        results = Api(admin).call("POST", "jobs/batch", [{"url": PAGE}] * 2, **{"Idempotency-Key": "k"}).json()
        return [item["job"]["incomplete"] for item in results["results"]]

    assert send() == [False, False]
    finish(claim_job(group), warnings=[JobWarning("not_settled", MESSAGE)])
    assert send() == [True, False]


def test_the_filter_does_not_read_the_jobs_without_warnings(group):
    incomplete = run_with(group, "not_settled")
    multiply(run_with(group), MANY)
    analyze()
    found = []
    assert rows_read(lambda: found.extend(Job.objects.filter(IS_INCOMPLETE).order_by("-created_at")[:51])) < MANY / 10
    assert found == [incomplete]


def test_the_console_marks_it_wherever_it_shows_the_job(admin, group):
    console, complete, job = ConsoleClient(admin), run_with(group, "dialog"), run_with(group, "not_settled")
    recurring = RecurringJob.objects.create(
        name="nightly", workload_class=job.workload_class, cron="0 3 * * *", job={"url": PAGE}, last_at=job.created_at
    )
    Job.objects.update(recurring_job=recurring)
    for page in (console.open(Job), console.open(recurring), console.open(job)):
        assert page_text(page).count("Succeeded Incomplete not_settled") == 1
    filtered = page_text(console.open(Job, result="incomplete"))
    assert str(job.pk)[:8] in filtered and str(complete.pk)[:8] not in filtered

    for page in (console.open(job), console.open(job, "tried")):
        assert "The result may be incomplete The page was still loading" in page_text(page)
        assert "telltale &lt;b&gt;" in page.text
    assert "may be incomplete" not in page_text(console.open(complete))
    as_operator = page_text(ConsoleClient(add_user("on-call", "operator")).open(job))
    assert "The result may be incomplete" in as_operator and "telltale" not in as_operator


def test_the_console_explains_each_code_and_the_error(admin, group):
    assert set(explanations.INCOMPLETE_WARNINGS) == set(warning_codes.INCOMPLETE)
    text = page_text(ConsoleClient(admin).open(run_with(group, failure=UNSETTLED)))
    assert "The page did not finish loading" in text and "take this code out of fail_on" in text

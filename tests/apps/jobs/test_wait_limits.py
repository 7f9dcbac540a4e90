"""`start_within_s` and `Prefer: wait` at and past their limits."""

import json
import time

import pytest

from apps.api.deferred_response import DeferredResponse
from apps.core.failures import ErrorKind, Failure
from apps.jobs.models import Job
from apps.jobs.scheduling.claims import claim_job
from tests.apps.jobs.test_api import problem
from tests.support.factories.records import PAGE, Api, finish, submit


@pytest.fixture
def api(admin, host):
    return Api(admin)


@pytest.fixture
def endpoints(group):
    submit()
    failed = finish(claim_job(group), failure=Failure(ErrorKind.APPLICATION, "step_failed", "No."))
    return [("POST", "jobs", {"url": PAGE}), ("GET", f"jobs/{submit().pk}"), ("POST", f"jobs/{failed.pk}/retry")]


def post_start_within(api, path, number):
    body = json.dumps({"url": PAGE, "start_within_s": "NUMBER"}).replace('"NUMBER"', number)
    return api.post(f"/api/v1/{path}", f"[{body}]" if path == "jobs/batch" else body, content_type="application/json")


@pytest.mark.parametrize("path", ["jobs", "jobs/batch", "screenshot"])
def test_start_within_s_is_capped_at_the_classs_queue_age(api, path):
    for number in ("90.5", "601", "1e9", "1e308", "9" * 300):
        post_start_within(api, path, number)
    waits = [(job.start_by - job.due_at).total_seconds() for job in Job.objects.order_by("created_at")]
    assert sorted(waits) == [90.5, 600, 600, 600, 600]


@pytest.mark.parametrize(
    "number", ["0", "-1", "1e999", "9" * 400, "9" * 5000, '"60"', "true"], ids=lambda text: text[:9]
)
def test_start_within_s_must_be_a_positive_finite_number(api, number):
    assert problem(post_start_within(api, "jobs", number)) == (400, "invalid", "start_within_s")


@pytest.mark.parametrize(
    ("text", "wait_s"), [("90.5", 90.5), ("3601", 3600), ("9" * 5000, 3600)], ids=lambda text: str(text)[:9]
)
def test_prefer_wait_is_capped_at_an_hour(api, endpoints, text, wait_s):
    for request in endpoints:
        before = time.monotonic()
        response = api.call(*request, Prefer=f"respond-async, wait={text}")
        assert isinstance(response, DeferredResponse)
        assert before + wait_s <= response._deadline <= time.monotonic() + wait_s


@pytest.mark.parametrize("text", ["-1", "1e3", "inf", "nan", ""])
def test_prefer_wait_is_refused_before_anything_is_done(api, endpoints, text):
    for request in [*endpoints, ("POST", f"{endpoints[1][1]}/cancel")]:
        assert problem(api.call(*request, Prefer=f"wait={text}")) == (400, "invalid", "Prefer")
    assert sorted(Job.objects.values_list("state", flat=True)) == ["failed", "queued"]

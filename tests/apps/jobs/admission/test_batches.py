"""Submitting many jobs in one request."""

from functools import partial

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.core.units import MB
from apps.jobs.admission import batches
from apps.jobs.models import Job
from tests.support.factories.records import PAGE, Api, add_class, submit
from tests.support.racing import race

JOB = {"url": PAGE}


@pytest.fixture
def send(admin, host):
    api = Api(admin)
    return lambda jobs, key="": api.call("POST", "jobs/batch", jobs, **{"Idempotency-Key": key})


def test_each_job_gets_its_own_result_in_order(send):
    add_class("small", queue_max_jobs=2)
    small = JOB | {"class": "small"}
    response = send([small, {"ulr": PAGE}, 7, small, small, {"url": "http://10.0.0.1/"}, JOB])
    results = response.json()["results"]
    assert (response.status_code, [result["status"] for result in results]) == (
        200,
        [202, 400, 400, 202, 429, 403, 202],
    )
    assert all(("job" in result) != ("error" in result) for result in results)
    assert results[1]["error"]["field"] == "ulr"
    assert (results[4]["error"]["code"], results[4]["error"]["retry_after_s"] > 0) == ("queue_full", True)
    queued = [str(job.pk) for job in Job.objects.order_by("queued_at")]
    assert [result["job"]["id"] for result in results if "job" in result] == queued


def test_a_batch_sent_again_adds_only_what_was_refused(send):
    jobs, key = [JOB, JOB | {"class": "later"}, JOB], "k" * 255
    first = send(jobs, key).json()["results"]
    add_class("later")
    second = send(jobs, key).json()["results"]
    assert [first[at]["job"]["id"] for at in (0, 2)] == [second[at]["job"]["id"] for at in (0, 2)]
    assert Job.objects.count() == 3
    assert send([{"url": f"{PAGE}/other"}], key).json()["results"][0]["error"]["code"] == "idempotency_conflict"


def test_its_keys_are_apart_from_plain_ones(send):
    plain = [submit(key=key) for key in ("k", "k0", "k:0", "k 0")]
    send([JOB], "k")
    assert Job.objects.count() == len(plain) + 1
    assert send([JOB], "k\t0").json()["field"] == "Idempotency-Key"


@pytest.mark.django_db(transaction=True)
def test_the_same_batch_at_the_same_moment_is_queued_once(admin, host):
    results = race(*[partial(batches.submit, admin, [JOB] * 10, idempotency_key="k")] * 3)
    assert results[0] == results[1] == results[2]
    assert Job.objects.count() == 10


def test_the_limit_on_size_is_each_jobs_own(send):
    add_class("small", changed_limits={"request_mb": 1})
    jobs = [{"class": "small", "html": "x" * int(share * MB)} for share in (0.7, 0.7, 1.1)]
    assert [result["status"] for result in send(jobs).json()["results"]] == [202, 202, 413]


def test_what_is_no_batch_is_refused_whole(send):
    assert [send(body).status_code for body in (JOB, None, [JOB] * 1001)] == [400, 400, 413]
    assert send([]).json() == {"results": []}
    assert not Job.objects.exists()


def test_the_response_costs_the_same_queries_for_any_number(admin, send, monkeypatch):
    def queries(count):
        admitted = batches.submit(admin, [JOB] * count)
        with monkeypatch.context() as patch, CaptureQueriesContext(connection) as seen:
            patch.setattr(batches, "submit", lambda *_, **__: admitted)
            assert len(send([]).json()["results"]) == count
        return len(seen)

    assert queries(1) == queries(20)

"""Submitting many jobs in one request."""

import math
import random
from datetime import timedelta
from functools import partial
from uuid import UUID

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.core.errors import Refusal
from apps.core.models import Event
from apps.core.units import MB
from apps.identities.models import Identity
from apps.jobs.admission import batches, enqueue, refusal_cache
from apps.jobs.models import QUEUE_ORDER, Job, JobInput
from apps.policies.models import WorkloadClass
from tests.apps.jobs.admission.test_backpressure import measured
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


def test_jobs_share_their_statements(admin, host):
    def queries(count):
        with CaptureQueriesContext(connection) as seen:
            assert len(set(batches.submit(admin, [JOB] * count, idempotency_key=str(count)))) == count
        return len(seen)

    submit()
    assert queries(2) == queries(100)


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_gets_the_same_results_as_its_jobs_one_by_one(admin, group, monkeypatch, seed):
    monkeypatch.setattr(refusal_cache, "MIN_STREAK", math.inf)
    monkeypatch.setattr(batches, "_CHUNK_JOBS", 25)
    measured(group, 2)
    add_class("small", queue_max_jobs=5)
    for name in "ab":
        Identity.objects.create(name=name, workload_class=WorkloadClass.objects.get(name="default"))
    submit(identity="a")
    later = (timezone.now() + timedelta(hours=1)).isoformat()
    kinds = [
        *({"start_within_s": 3} | on for on in ({}, {}, {"identity": "a"}, {"identity": "b"})),
        *({"not_before": later} | on for on in ({}, {"identity": "b"})),
        {"not_before": "0001-01-01T00:00:00+23:00"},
        {"class": "small"},
        {"identity": "missing"},
    ]
    jobs = [JOB | kind for kind in random.Random(seed).choices(kinds, k=60)]

    def describe(size):
        with transaction.atomic():
            results = [result for at in range(0, 60, size) for result in batches.submit(admin, jobs[at : at + size])]
            positions = {result.pk: at for at, result in enumerate(results) if isinstance(result, Job)}
            stored = Job.objects.filter(pk__in=positions).order_by(*QUEUE_ORDER)
            events = Event.objects.filter(subject__in=map(str, positions)).order_by("pk")
            description = (
                [(str(result), result.retry_after_s) for result in results if isinstance(result, Refusal)],
                [(positions[job.pk], job.is_behind, job.start_by - job.due_at, job.input.terms) for job in stored],
                [(positions[UUID(event.subject)], event.kind, event.data) for event in events],
                {result.code for result in results if isinstance(result, Refusal)},
            )
            transaction.set_rollback(True)
        return description

    together = describe(60)
    assert together == describe(1)
    assert together[-1] >= {"cannot_start_in_time", "invalid"}


@pytest.mark.parametrize(
    ("change", "code"), [({"queue_max_jobs": 2}, "queue_full"), ({"mode": "paused"}, "admission_paused")]
)
def test_a_class_that_changes_before_it_is_locked_refuses_only_its_own_jobs(admin, host, monkeypatch, change, code):
    add_class("other")
    insert = enqueue.enqueue

    def change_and_insert(admitted):
        WorkloadClass.objects.filter(name="other").update(**change)
        return insert(admitted)

    monkeypatch.setattr(enqueue, "enqueue", change_and_insert)
    results = batches.submit(admin, [JOB | {"class": "other"}, JOB] * 3)
    assert results[4].code == code
    assert Job.objects.filter(workload_class__name="default").count() == 3
    assert Job.objects.filter(workload_class__name="other").count() == change.get("queue_max_jobs", 0)
    assert JobInput.objects.count() == Event.objects.filter(kind="job.queued").count() == Job.objects.count()


@pytest.mark.django_db(transaction=True)
def test_concurrent_batches_with_their_classes_in_opposite_orders_keep_the_bounds(admin, host):
    for name in "ab":
        add_class(name, queue_max_jobs=30)
    orders = [[JOB | {"class": name} for name in names * 20] for names in ("ab", "ba", "ab", "ba")]
    results = race(*(partial(batches.submit, admin, jobs) for jobs in orders))
    assert sum(isinstance(result, Job) for batch in results for result in batch) == Job.objects.count() == 60
    assert Job.objects.filter(workload_class__name="a").count() == 30

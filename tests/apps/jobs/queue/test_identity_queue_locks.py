"""Admission and cancellation while a host is claiming the first job of an identity."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from apps.core.db import raw_sql
from apps.identities.models import Identity
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Job
from apps.jobs.queue import claimable
from apps.jobs.scheduling.claims import claim_job
from apps.policies.models import WorkloadClass
from tests.support.factories.records import finish, submit
from tests.support.waiting import until

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def line(group):
    Identity.objects.create(name="shop", workload_class=WorkloadClass.objects.get())
    return [submit(identity="shop") for _ in range(2)]


@pytest.fixture
def elsewhere():
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit
        thread.submit(lambda: connection.close()).result()


def test_admission_does_not_wait_and_its_job_has_its_turn(group, line, elsewhere):
    with transaction.atomic():
        first = claim_job(group)
        third = elsewhere(submit, identity="shop").result(timeout=8)
    assert [finish(first), finish(claim_job(group)), finish(claim_job(group))] == [*line, third]


def test_cancelling_the_identitys_jobs_does_not_deadlock_with_the_claim(group, line, elsewhere):
    # So that the second is stored before the first, in the table and in the indexes.
    Job.objects.filter(pk=line[0].pk).update(start_by=line[1].start_by.replace(year=3000, day=1))
    with transaction.atomic():
        assert claimable.for_region(group.host.region_id).lock_next(line[0].workload_class_id) == line[0]
        withdrawing = elsewhere(job_transitions.cancel_queued, [job.pk for job in line])
        until(
            lambda: raw_sql.fetch_all("SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))", ())
        )
        first = claim_job(group)
    withdrawing.result()
    assert (finish(first).state, Job.objects.get(pk=line[1].pk).state) == ("succeeded", "cancelled")

"""The hand-written SQL for jobs gives the same results as the ORM."""

import pytest
from django.db import connection
from django.db.models.functions import Now
from django.test.utils import CaptureQueriesContext

from apps.core.db import raw_sql
from apps.core.failures import ErrorKind, Failure
from apps.jobs import sql
from apps.jobs.lifecycle import transitions
from apps.jobs.models import OPEN_STATES, Job, JobState
from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.outcome import Capture
from tests.support.factories.records import Api, add_class, finish, submit


@pytest.fixture
def jobs(host):
    """Create an ordinary job and a trial job in each state."""
    for state in JobState:
        for trial_host in (None, host):
            finished_at = None if state in OPEN_STATES else Now()
            Job.objects.filter(pk=submit().pk).update(state=state, finished_at=finished_at, trial_host=trial_host)


def select_ids(condition):
    return {job_id for (job_id,) in raw_sql.fetch_all(f"SELECT id FROM jobs_job WHERE {condition}")}


@pytest.mark.parametrize("condition", [sql.IS_QUEUED, sql.IS_QUEUED_FOR_CLAIMS])
def test_queued(jobs, condition):
    expected = {job.pk for job in Job.objects.queued()}
    assert len(expected) == 2
    assert select_ids(condition) == expected


def test_queued_without_trials(jobs):
    assert select_ids(sql.IS_QUEUED_WITHOUT_TRIALS) == {Job.objects.queued().without_trials().get().pk}


def test_queue_length(jobs):
    workload_class = submit().workload_class
    submit(add_class("other").name)
    length = raw_sql.fetch_value(f"SELECT {sql.queue_length('%(class)s')}", {"class": workload_class.pk})
    assert length == workload_class.jobs.queued().without_trials().count() == 2


def test_marking_jobs_for_cancellation_locks_the_unfinished_ones_in_queue_order(jobs):
    job_ids = [job.pk for job in Job.objects.all()]
    with CaptureQueriesContext(connection) as queries:
        transitions.mark_for_cancellation(job_ids)
    (update,) = (query["sql"] for query in queries if query["sql"].startswith("UPDATE"))
    assert update.replace('"', "").endswith("ORDER BY U0.queued_at ASC, U0.created_at ASC FOR NO KEY UPDATE)")
    assert {job.state for job in Job.objects.exclude(cancel_requested_at=None)} == set(OPEN_STATES)
    assert Job.objects.overdue().count() == 2


def test_a_job_read_by_itself_is_the_same_as_in_the_list(admin, group):
    api = Api(admin)
    submit()
    finish(claim_job(group), captures=[Capture("screenshot.png", "image/png", b"pixels", is_output=True)])
    submit()
    failed = finish(claim_job(group), failure=Failure(ErrorKind.APPLICATION, "step_failed", "No such button."))
    assert api.call("POST", f"jobs/{failed.pk}/retry").status_code == 202

    listed = api.call("GET", "jobs").json()["results"]
    assert [(job["state"], len(job["artifacts"]), bool(job["retried_as"])) for job in listed] == [
        ("queued", 0, False),
        ("failed", 0, True),
        ("succeeded", 1, False),
    ]
    for job in listed:
        detail = api.call("GET", f"jobs/{job['id']}").json()
        del detail["result"]
        assert detail == job

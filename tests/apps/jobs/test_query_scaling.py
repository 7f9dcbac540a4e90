"""A job's work in the database does not grow with the queue or the history. Rows read are counted, not time."""

import pytest
from django.db import connection

from apps.core.db import raw_sql
from apps.fleet.models import Host
from apps.identities.models import Identity
from apps.jobs import retention
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.models import Job
from apps.jobs.scheduling.claims import StartTooSoon, claim_job
from apps.jobspec.outcome import AttemptOutcome
from apps.policies.models import WorkloadClass
from tests.support.factories.records import finish, submit

MANY = 3000
# Live rows only: the indexes still hold what earlier tests rolled back.
_READ = """
    SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0))::int FROM pg_stat_xact_user_tables
"""


def copy(table, source, count, **values):
    with connection.cursor() as cursor:
        described = connection.introspection.get_table_description(cursor, table)
        columns = {column.name: column.name for column in described if column.name != "id"} | values
        cursor.execute(
            f"INSERT INTO {table} ({', '.join(columns)}) SELECT {', '.join(columns.values())} "
            f"FROM {table}, generate_series(1, {count}) AS n WHERE {source}"
        )


def multiply(job, count, **values):
    job_id = f"md5('{job.pk}' || n)::uuid"
    later = {name: f"{name} + n * interval '1 microsecond'" for name in ("created_at", "queued_at")}
    copy("jobs_job", f"id = '{job.pk}'", count, id=job_id, **later, **values)
    copy("jobs_jobinput", f"job_id = '{job.pk}'", count, job_id=job_id)
    copy("jobs_attempt", f"job_id = '{job.pk}'", count, id="-n", job_id=job_id)
    copy("jobs_lease", f"job_id = '{job.pk}'", count, attempt_id="-n", job_id=job_id)
    copy("core_event", f"subject = '{job.pk}'", count, subject=f"{job_id}::text")


def execute(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)


def analyze():
    execute("ANALYZE jobs_job, jobs_jobinput, jobs_attempt, jobs_lease, core_event")


def rows_read(call):
    [(before,)] = raw_sql.fetch_all(_READ, [])
    call()
    return raw_sql.fetch_all(_READ, [])[0][0] - before


@pytest.fixture(params=["force_custom_plan", "force_generic_plan"])
def history(request, group):
    """A prepared statement gets both kinds of plan. The statistics are from before there was a queue."""
    WorkloadClass.objects.update(queue_max_jobs=10 * MANY, queue_max_age_s=86_400)
    submit()
    multiply(finish(claim_job(group)), MANY)
    analyze()
    execute(f"SET LOCAL plan_cache_mode = {request.param}")
    threshold, connection.connection.prepare_threshold = connection.connection.prepare_threshold, 0
    yield
    connection.connection.prepare_threshold = threshold


def test_claim_and_finish_read_a_few_rows_of_a_long_queue(group, history):
    multiply(submit(), MANY)
    for _ in ("with stale statistics", "with fresh ones"):
        assert rows_read(lambda: finish(claim_job(group))) < MANY / 10
        analyze()


def test_a_claim_does_not_walk_an_identitys_backlog(group, history):
    Identity.objects.create(name="shop", workload_class=WorkloadClass.objects.get())
    submit(identity="shop")
    multiply(submit(identity="shop"), MANY)
    running = [claim_job(group)]
    for _ in ("with stale statistics", "with fresh ones"):
        assert rows_read(lambda: claim_job(group)) < MANY / 10
        submit()
        assert rows_read(lambda: finish(claim_job(group))) < MANY / 10
        finish(running.pop())
        assert rows_read(lambda: running.append(claim_job(group))) < MANY / 10
        analyze()
    assert Job.objects.filter(identity__isnull=False, state="succeeded").count() == 2


def test_periodic_tasks_with_nothing_due_read_none_of_the_history(group, history):
    for task in (
        retention.sweep,
        attempt_finish.fence_expired_leases,
        lambda: attempt_finish.release_slots(group, ()),
    ):
        assert rows_read(task) < MANY / 10


def test_a_job_takes_few_statements_and_a_claim_on_an_empty_queue_one(group, django_assert_max_num_queries):
    with django_assert_max_num_queries(1):
        assert claim_job(group) is None
    submit()
    # Each count has the two of a savepoint, which stands for the transaction here.
    with django_assert_max_num_queries(10):
        claimed = claim_job(group)
    with django_assert_max_num_queries(5):
        assert attempt_finish.finish(claimed, AttemptOutcome(), [])


@pytest.mark.django_db(transaction=True)
def test_a_claim_that_comes_too_soon_keeps_the_prepared_statements(group):
    Host.objects.update(start_interval_s=3600)
    submit(), submit()
    claim_job(group)
    for _ in range(10):
        with pytest.raises(StartTooSoon):
            claim_job(group)
    assert any(
        "fleet_host host" in statement
        for (statement,) in raw_sql.fetch_all("SELECT statement FROM pg_prepared_statements", [])
    )

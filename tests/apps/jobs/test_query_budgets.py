"""What a request costs the database, in statements and in rows read."""

from collections import Counter
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.db.models import F, Sum
from django.utils import timezone

from apps.core import errors
from apps.core.db import raw_sql
from apps.identities.models import Identity
from apps.jobs import selectors as job_selectors
from apps.jobs import sql
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Attempt, Job, Tally
from apps.jobs.scheduling.claims import claim_job
from apps.policies.models import WorkloadClass
from tests.support.factories.records import PAGE, Api, add_class, add_user, finish, submit
from tests.support.racing import race

MANY = 3000
_READ = "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0))::int FROM pg_stat_xact_user_tables"


def execute(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)


def multiply(job, count):
    columns = {field.column: field.column for field in Job._meta.concrete_fields} | {"id": "gen_random_uuid()"}
    execute(
        f"INSERT INTO jobs_job ({', '.join(columns)}) SELECT {', '.join(columns.values())} "
        f"FROM jobs_job, generate_series(1, {count}) WHERE id = '{job.pk}'"
    )


def rows_read(call):
    [(before,)] = raw_sql.fetch_all(_READ, [])
    call()
    return raw_sql.fetch_all(_READ, [])[0][0] - before


def tomorrow():
    return (timezone.now() + timedelta(days=1)).isoformat()


def assert_tally_is_right():
    queued = Job.objects.filter(state="queued", trial_host=None).values_list("workload_class", "identity")
    tallied = Tally.objects.values_list("class_id", "identity_id").annotate(Sum("jobs"))
    assert {row[:2]: row[2] for row in tallied if row[2]} == Counter(
        (class_id, identity or 0) for class_id, identity in queued
    )


@pytest.fixture
def shop(group):
    """Two jobs a second, and an identity."""
    WorkloadClass.objects.update(queue_max_jobs=10 * MANY, queue_max_age_s=86_400)
    for _ in range(5):
        submit()
        finish(claim_job(group))
    Attempt.objects.update(started_at=F("finished_at") - timedelta(seconds=2))
    return Identity.objects.create(name="shop", workload_class=WorkloadClass.objects.get())


def test_a_producers_requests_take_few_statements(group, django_assert_num_queries):
    api = Api(add_user("producer", submits_to=["default"]))
    # Token, any role, policy, grant, hosts, limits, backlog, lock and two inserts; two for a savepoint.
    with django_assert_num_queries(12):
        api.call("POST", "screenshot", {"url": PAGE})
    job = finish(claim_job(group))
    with django_assert_num_queries(1):
        job_selectors.get_job_with_output(job.pk)
    with django_assert_num_queries(5):
        assert len(api.call("GET", f"jobs/{job.pk}").json()["attempts"]) == 1
    with django_assert_num_queries(12 + 4):
        assert api.call("POST", "jobs", {"url": PAGE}).json()["waiting_for"] == "slot"


@pytest.mark.parametrize("plans", ["force_custom_plan", "force_generic_plan"])
@pytest.mark.parametrize("on_identity", [{}, {"identity": "shop"}])
def test_a_submission_reads_few_rows_of_a_long_queue(admin, shop, plans, on_identity, monkeypatch):
    api = Api(admin)
    multiply(Job.objects.first(), MANY)
    execute("ANALYZE jobs_job")
    submit(**on_identity)
    multiply(submit(**on_identity), MANY)
    execute(f"SET LOCAL plan_cache_mode = {plans}")
    monkeypatch.setattr(connection.connection, "prepare_threshold", 0)

    def answered(status, **fields):
        response = api.call("POST", "jobs", {"url": PAGE, **fields}, **{"Idempotency-Key": str(timezone.now())})
        assert response.status_code == status

    def submit_each_kind():
        WorkloadClass.objects.update(queue_max_jobs=10 * MANY)
        answered(202)
        answered(202, identity="shop")
        answered(429, start_within_s=60, **on_identity)
        WorkloadClass.objects.update(queue_max_jobs=MANY)
        answered(429)

    for _ in ("with stale statistics", "with fresh ones"):
        assert rows_read(submit_each_kind) < MANY / 5
        execute("ANALYZE jobs_job")


@pytest.mark.parametrize("scheduled", [10, sql.MAX_SCHEDULED + 100])
def test_jobs_that_are_not_due_fill_the_queue_but_delay_nobody(shop, scheduled):
    multiply(submit(not_before=tomorrow()), scheduled)
    multiply(submit(), 21)
    assert submit(start_within_s=10)
    with pytest.raises(errors.CannotStartInTime):
        submit(start_within_s=10)
    WorkloadClass.objects.update(queue_max_jobs=scheduled + 25)
    assert submit()
    with pytest.raises(errors.QueueFull):
        submit()


def test_an_identitys_jobs_for_later_delay_none_of_its_own(shop):
    multiply(submit(identity="shop", not_before=tomorrow()), 50)
    for _ in range(5):
        submit(identity="shop", start_within_s=10)
    with pytest.raises(errors.CannotStartInTime):
        submit(identity="shop", start_within_s=10)


def test_lists_are_planned_for_the_values_that_they_are_given(admin, host):
    api = Api(admin)
    for _ in range(10):
        assert api.call("GET", "jobs?state=failed").status_code == 200
    prepared = "SELECT statement FROM pg_prepared_statements WHERE statement LIKE %s"
    assert not raw_sql.fetch_all(prepared, ['%retried_as%"state" = $%LIMIT 51'])


@pytest.mark.parametrize("query", ["class=rare", "class=unknown", "region=unknown", "submitter=producer"])
def test_a_list_of_a_rare_name_does_not_walk_the_history(admin, shop, query):
    api = Api(admin)
    add_class("rare"), add_user("producer")
    multiply(Job.objects.first(), MANY)
    execute("ANALYZE jobs_job, policies_workloadclass, policies_region, auth_user")
    assert rows_read(lambda: api.call("GET", f"jobs?{query}").json()["results"]) < MANY / 5


def test_the_tally_follows_every_way_into_and_out_of_the_queue(shop, group):
    jobs = [submit(identity="shop"), submit(identity="shop"), submit(), submit(), submit()]
    claimed = claim_job(group)
    changes = (
        lambda: Job.objects.filter(pk=claimed.lease.job_id).update(state="queued"),
        lambda: job_transitions.request_cancellation(jobs[1].pk),
        lambda: Job.objects.filter(pk=jobs[2].pk).delete(),
        lambda: Job.objects.filter(state="queued").update(state="expired", finished_at=timezone.now()),
    )
    for change in changes:
        change()
        assert_tally_is_right()
    assert not Tally.objects.filter(identity_id=shop.pk).exists()


@pytest.mark.django_db(transaction=True)
def test_an_open_transaction_on_the_tally_makes_no_other_wait(shop):
    first, second = submit(), submit()

    def cancel_the_second():
        execute("SET lock_timeout = '1s'")
        job_transitions.request_cancellation(second.pk)
        return submit().state

    with transaction.atomic():
        job_transitions.request_cancellation(first.pk)
        assert race(cancel_the_second) == ["queued"]
    assert_tally_is_right()

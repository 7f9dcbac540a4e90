"""One job at a time for each identity, in order, with its session handed from each to the next."""

import threading
from datetime import timedelta
from functools import partial

import pytest
from django.db import IntegrityError, transaction
from django.db.models.functions import Now
from django.utils import timezone

from apps.core.failures import ErrorKind, Failure
from apps.identities import sessions
from apps.identities.models import Identity, StoredSession
from apps.jobs.lifecycle import attempt_finish, leases
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Job, Lease
from apps.jobs.queue import claimable, wait_reasons
from apps.jobs.scheduling.claims import claim_job
from apps.policies.models import Region, Route, WorkloadClass
from tests.support.factories.records import add_class, add_group, add_host, finish, submit
from tests.support.racing import race

RESET = Failure(ErrorKind.NETWORK, "connection_reset", "The connection was reset.")
TIMEOUT = Failure(ErrorKind.TIMEOUT, "timeout", "The job took too long.")


def storage(token):
    return {"cookies": [{"name": "token", "value": token}], "origins": []}


@pytest.fixture
def shop(host):
    return Identity.objects.create(name="shop", workload_class=WorkloadClass.objects.get())


def next_job(group, **fields):
    submit(**{"identity": "shop"} | fields)
    return claim_job(group)


def test_a_waiting_job_holds_no_slot_and_holds_up_no_other_identity(group, shop):
    Identity.objects.create(name="bank", workload_class=shop.workload_class)
    first, second, bank, plain = submit(identity="shop"), submit(identity="shop"), submit(identity="bank"), submit()
    claims = list(iter(partial(claim_job, group), None))
    assert [claimed.lease.job for claimed in claims] == [first, bank, plain]
    assert (leases.holding_slots().count(), wait_reasons.get_wait_reasons([second])) == (3, {second.pk: "identity"})

    held = finish(claims[0]).attempts.get().timings_ms
    waited = finish(claim_job(group)).attempts.get().timings_ms
    assert held["identity_wait"] == 0 < held["identity_hold"]
    assert 0 < waited["identity_wait"] <= waited["queued"]


def test_a_job_that_waits_for_its_retry_keeps_its_place(group, shop):
    WorkloadClass.objects.update(retry_backoff_s=60)
    first, _ = submit(identity="shop"), submit(identity="shop")
    finish(claim_job(group), failure=RESET)
    assert claim_job(group) is None
    Job.objects.update(due_at=Now())
    assert claim_job(group).lease.job == first


@pytest.mark.django_db(transaction=True)
def test_hosts_that_race_lease_an_identity_once_and_in_order(host, shop):
    racers = [add_group(member) for member in (host, *(add_host(f"host-{at}") for at in range(5)))]
    for job in [submit(identity="shop") for _ in range(5)]:
        (claimed,) = filter(None, race(*(partial(claim_job, racer) for racer in racers)))
        assert finish(claimed) == job


def test_the_database_refuses_a_second_lease_on_an_identity(group, shop):
    next_job(group)
    other = next_job(group, identity=None)
    with pytest.raises(IntegrityError, match="one_lease_per_identity"), transaction.atomic():
        Lease.objects.filter(pk=other.lease.pk).update(identity=shop)


def test_the_session_is_encrypted_and_passed_to_the_next_job_after_a_failure_too(group, shop):
    first = next_job(group)
    assert first.spec.session == {}
    finish(first, session=storage("rotated"), failure=TIMEOUT)
    assert b"rotated" not in bytes(StoredSession.objects.get().sealed)
    assert next_job(group).spec.session == storage("rotated")
    assert Identity.objects.get().overruns == 1


def test_a_class_that_discards_storage_starts_each_job_from_the_import(group, shop):
    WorkloadClass.objects.update(storage="discard")
    first = next_job(group)
    sessions.replace(first.session.key, storage("imported"))
    finish(first)
    finish(next_job(group), session=storage("changed"))
    assert next_job(group).spec.session == storage("imported")


def test_an_import_during_a_job_wins(group, shop):
    running = next_job(group)
    sessions.replace(running.session.key, storage("imported"))
    finish(running, session=storage("older"))
    assert next_job(group).spec.session == storage("imported")


def test_a_fenced_job_leaves_the_last_session_marked_uncertain(group, shop):
    finish(next_job(group), session=storage("good"))
    next_job(group, steps=[{"do": "click", "selector": "a"}])
    assert next_job(group) is None
    Lease.objects.update(expires_at=Now())
    attempt_finish.fence_expired_leases()
    following = claim_job(group)
    assert (following.spec.session, Identity.objects.get().overruns) == (storage("good"), 1)
    assert [warning["code"] for warning in finish(following, session=storage("new")).warnings] == ["session_uncertain"]
    assert StoredSession.objects.get().state == "saved"


def test_another_region_is_a_new_session_and_a_copied_one_does_not_open_there(group):
    eu = Region.objects.create(name="eu")
    Route.objects.create(name="eu", region=eu)
    Identity.objects.create(name="shop", workload_class=add_class("both", routes=["default", "eu"]))
    abroad = add_group(add_host("eu-1", region="eu"))
    finish(next_job(group, workload_class="both"), session=storage("local"))

    moved = next_job(abroad, workload_class="both", region="eu")
    assert moved.spec.session == {}
    assert [warning["code"] for warning in finish(moved, session=storage("eu")).warnings] == ["new_session"]

    StoredSession.objects.filter(region=eu).update(sealed=StoredSession.objects.exclude(region=eu).get().sealed)
    assert next_job(abroad, workload_class="both", region="eu") is None
    assert Job.objects.latest("created_at").error["code"] == "cannot_decrypt"


@pytest.mark.parametrize("leaving", [{0}, {1}, {0, 1}, {0, 2}, {0, 1, 2}])
@pytest.mark.parametrize("how", ["cancelled", "expired"])
def test_an_identitys_queue_advances_whichever_jobs_leave_it(group, shop, leaving, how):
    jobs = [submit(identity="shop") for _ in range(4)]
    assert [job.is_behind for job in jobs] == [False, True, True, True]
    gone = [jobs[at].pk for at in leaving]
    if how == "cancelled":
        job_transitions.cancel_queued(gone)
    else:
        Job.objects.filter(pk__in=gone).update(start_by=Now())
        job_transitions.expire_overdue()
    left = [job for job in jobs if job.pk not in gone]
    assert [finish(claim_job(group)) for _ in left] == left


@pytest.mark.django_db(transaction=True)
def test_two_sweeps_that_share_the_queues_of_two_identities_do_not_deadlock(shop, monkeypatch):
    Identity.objects.create(name="bank", workload_class=shop.workload_class)
    shop_1, shop_2, bank_1, bank_2 = (submit(identity=name) for name in ("shop", "shop", "bank", "bank"))
    # Each sweep finds the first of one line, and the second of the other.
    for job in (shop_1, bank_2, bank_1, shop_2):
        Job.objects.filter(pk=job.pk).update(start_by=Now())
    monkeypatch.setattr(job_transitions, "_EXPIRY_BATCH_SIZE", 2)
    one_has_a_job, both_have, move_up_after = threading.Event(), threading.Event(), claimable.advance_identity_queue

    def once_both_have_a_job(job):
        (both_have if one_has_a_job.is_set() else one_has_a_job).set()
        assert both_have.wait(30)
        move_up_after(job)

    def second_sweep():
        assert one_has_a_job.wait(30)
        job_transitions.expire_overdue()

    monkeypatch.setattr(claimable, "advance_identity_queue", once_both_have_a_job)
    assert race(job_transitions.expire_overdue, second_sweep) == [None, None]
    job_transitions.expire_overdue()
    assert [job.state for job in Job.objects.all()] == ["expired"] * 4


def test_a_job_does_not_wait_behind_one_that_is_scheduled_for_later(group, shop):
    submit(identity="shop", not_before=(timezone.now() + timedelta(hours=1)).isoformat())
    assert next_job(group)


@pytest.mark.django_db(transaction=True)
def test_no_job_is_left_behind_while_others_arrive_start_and_are_cancelled(group, shop):
    def run():
        return (claimed := claim_job(group)) and finish(claimed)

    for _ in range(15):
        line = [submit(identity="shop") for _ in range(2)]
        cancels = (partial(job_transitions.request_cancellation, job.pk) for job in line)
        results = race(run, *cancels, partial(submit, identity="shop"))
        assert not [result for result in results if isinstance(result, Exception)]
        while run():
            pass
        assert not Job.objects.filter(state="queued").exists()

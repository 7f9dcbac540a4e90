"""Which hosts are woken for a job, and when."""

import asyncio
from collections import Counter
from contextlib import closing
from uuid import uuid4

import pytest

from apps.core.events import event_log
from apps.core.events.event_log import PgNotification
from apps.core.events.pg_listener import PgListener
from apps.fleet import groups
from apps.fleet.models import Group, Host
from apps.identities.models import Identity
from apps.jobs.scheduling.claims import claim_job
from apps.policies.models import Route, WorkloadClass
from apps.runner.worker import wakeup
from apps.runner.worker.wakeup import ClaimWakeup, HostRank
from tests.support.factories.records import add_class, add_group, add_host, finish, submit


def test_of_fifty_hosts_one_looks_at_once_and_each_has_its_turn():
    places, first = [HostRank(number, 50) for number in range(50)], Counter()
    for job_id in (str(uuid4()) for _ in range(2000)):
        delays = sorted((place.delay_s(job_id), place) for place in places)
        assert [delay for delay, _ in delays[:3]] == [0, wakeup.STAGGER_STEP_S, 2 * wakeup.STAGGER_STEP_S]
        assert delays[-1][0] == wakeup.MAX_DELAY_S
        first[delays[0][1]] += 1
    assert len(first) == 50


def test_a_host_takes_turns_only_with_those_that_could_have_its_jobs(group):
    add_class("vault", isolation="host")
    second, paused = add_group(add_host("two")), add_host("paused")
    dedicated = add_group(add_host("vault-1", dedicated_to="vault"), "")
    Host.objects.filter(pk=paused.pk).update(mode="paused")
    assert list(map(wakeup.get_host_rank, (group, second, dedicated))) == [(0, 2), (1, 2), (0, 1)]


async def test_a_worker_waits_for_its_turn_unless_the_hint_is_its_own():
    look = ClaimWakeup(Group(pk=7, host=Host(pk=3, name="one")))
    look.rank = HostRank(0, 2)
    others = next(job_id for job_id in map(str, range(100)) if look.rank.delay_s(job_id))
    for hint, is_woken in {
        PgNotification("group.wanted", "7"): True,
        PgNotification("group.wanted", "3"): False,
        PgNotification("slot.freed", "3"): True,
        PgNotification("slot.freed", "7"): False,
        PgNotification("host.resumed", "one"): True,
        PgNotification("job.queued", others): False,
    }.items():
        look.clear()
        look.handle_notification(hint)
        assert look.is_set() == is_woken
    await asyncio.wait_for(look.wait(), 10)


@pytest.mark.django_db(transaction=True)
def test_a_job_wakes_the_workers_of_its_own_pool_first(group):
    with closing(PgListener(event_log.WORK_CHANNEL)) as listener:
        list(listener.wait(0))
        submit()
        queued = next(listener.wait(60))

    async def is_woken_at_once(pool):
        claim_wakeup = ClaimWakeup(Group(pk=7, host=group.host, pool=pool))
        claim_wakeup.handle_notification(queued)
        at_once = claim_wakeup.is_set()
        await asyncio.wait_for(claim_wakeup.wait(), 60)
        return at_once

    assert [asyncio.run(is_woken_at_once(pool)) for pool in (group.pool, "")] == [True, False]


@pytest.mark.django_db(transaction=True)
def test_a_success_wakes_hosts_only_if_it_frees_what_its_own_group_would_not_take(group):
    Identity.objects.create(name="shop", workload_class=WorkloadClass.objects.get())

    def heard(before_the_end=lambda: None, **fields):
        submit(**fields)
        claimed = claim_job(group)
        before_the_end()
        with closing(PgListener(event_log.WORK_CHANNEL)) as doorbell:
            list(doorbell.wait(0))
            finish(claimed)
            event_log.notify_hosts("last", "")
            kinds = (hint.kind for hint in doorbell.wait(10))
            return list(iter(kinds.__next__, "last"))

    assert heard() == []
    assert heard(identity="shop") == ["job.succeeded"]
    Route.objects.update(max_jobs=5)
    assert heard() == ["job.succeeded"]
    Route.objects.update(max_jobs=None)
    assert heard(lambda: groups.drain(group, "test")) == ["slot.freed"]

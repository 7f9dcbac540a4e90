"""Listeners that poll while the database is crowded, and listen again afterwards."""

import asyncio
from contextlib import closing

import pytest
from django.db import transaction

from apps.core.events import event_log, pg_listener, poll_fallback
from apps.core.events.pg_listener import CONNECTED, POLL, PgListener

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(poll_fallback, "MIN_CONNECTIONS", 2)
    monkeypatch.setattr(poll_fallback, "MIN_EVENTS_PER_S", 0.001)
    monkeypatch.setattr(poll_fallback, "POLL_INTERVAL_S", 0.1)
    monkeypatch.setattr(pg_listener, "_PING_INTERVAL_S", 1)


def log(kind):
    with transaction.atomic():
        event_log.record(kind, "one", wake=True)


def goes_there_and_back(hear):
    """`hear` gives the next hint."""
    while hear() != POLL:
        log("host.busy")
    log("host.unheard")
    # With no more events the crowd is gone. Hints that the log does not keep show when the listener is back.
    heard = []
    while "host.back" not in heard:
        event_log.notify_hosts("host.back", "one")
        heard.append(hear().kind)
    assert "host.unheard" not in heard


def test_a_doorbell_polls_only_while_the_database_is_crowded():
    with closing(PgListener(event_log.WORK_CHANNEL, may_poll=True)) as doorbell:
        goes_there_and_back(lambda: ([pg_listener.CONNECTED, *doorbell.wait(0.1)])[-1])


def test_so_does_a_listener_on_a_loop():
    with asyncio.Runner() as runner:
        hints = pg_listener.listen(event_log.WORK_CHANNEL, may_poll=True)

        async def hear():
            return await anext(hints)

        goes_there_and_back(lambda: runner.run(hear()))


@pytest.mark.parametrize(("connections", "logged", "is_crowded"), [(2, 1, True), (1, 1000, False), (1000, 0, False)])
def test_a_crowd_takes_both_many_connections_and_many_events(connections, logged, is_crowded):
    gauge = poll_fallback.TrafficMonitor()
    assert not gauge.update([(5, connections)])
    assert gauge.update([(5 + logged, connections)]) == gauge.is_crowded == is_crowded


def test_a_listener_that_stops_at_one_hint_gets_those_that_came_with_it_later():
    with closing(PgListener(event_log.WORK_CHANNEL)) as doorbell:
        assert list(doorbell.wait(0)) == [CONNECTED]
        with transaction.atomic():
            for kind in "abc":
                event_log.notify_hosts(kind, "")
        assert [next(doorbell.wait(5), CONNECTED).kind for _ in "abc"] == ["a", "b", "c"]

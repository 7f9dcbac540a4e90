"""Listeners poll while NOTIFY traffic is high, and listen again afterwards."""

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


def goes_there_and_back(receive):
    """Check the switch to polling and back. `receive` returns the next notification."""
    while receive() != POLL:
        log("host.busy")
    log("host.unheard")
    # Without events the traffic is low again. Notifications that record no event show when the listener is back.
    received = []
    while "host.back" not in received:
        event_log.notify_hosts("host.back", "one")
        received.append(receive().kind)
    assert "host.unheard" not in received


def test_a_sync_listener_polls_only_while_traffic_is_high():
    with closing(PgListener(event_log.WORK_CHANNEL, may_poll=True)) as listener:
        goes_there_and_back(lambda: ([pg_listener.CONNECTED, *listener.wait(0.1)])[-1])


def test_an_async_listener_polls_only_while_traffic_is_high():
    with asyncio.Runner() as runner:
        notifications = pg_listener.listen(event_log.WORK_CHANNEL, may_poll=True)

        async def hear():
            return await anext(notifications)

        goes_there_and_back(lambda: runner.run(hear()))


@pytest.mark.parametrize(("connections", "logged", "should_poll"), [(2, 1, True), (1, 1000, False), (1000, 0, False)])
def test_polling_needs_both_many_connections_and_many_events(connections, logged, should_poll):
    traffic = poll_fallback.TrafficMonitor()
    assert not traffic.update([(5, connections)])
    assert traffic.update([(5 + logged, connections)]) == traffic.should_poll == should_poll


def test_a_listener_that_stops_at_one_notification_gets_those_that_came_with_it_later():
    with closing(PgListener(event_log.WORK_CHANNEL)) as listener:
        assert list(listener.wait(0)) == [CONNECTED]
        with transaction.atomic():
            for kind in "abc":
                event_log.notify_hosts(kind, "")
        assert [next(listener.wait(5), CONNECTED).kind for _ in "abc"] == ["a", "b", "c"]

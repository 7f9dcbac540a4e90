"""Connections and listeners on a network that silently drops them."""

import asyncio
import contextlib

import psycopg
import pytest
from django import db
from django.db import connection

from apps.core.db import connections
from apps.core.events import pg_listener
from apps.core.events.event_log import PgNotification
from controlplane.config.data_folder import DataFolder
from tests.support.servers.relay import Relay
from tests.support.waiting import until

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def direct():
    with psycopg.connect(**connection.get_connection_params(), autocommit=True) as other:
        yield other


@pytest.fixture
def relay(direct, monkeypatch):
    with (
        contextlib.closing(Relay(DataFolder.current().sockets / ".s.PGSQL.5432")) as relay,
        monkeypatch.context() as patch,
    ):
        patch.setattr(pg_listener, "_PING_INTERVAL_S", 1)
        patch.setitem(connection.settings_dict, "HOST", "127.0.0.1")
        patch.setitem(connection.settings_dict, "PORT", relay.port)
        connection.close()
        yield relay
        connection.close()


def ask(query):
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()


def test_a_statement_gives_up_on_silence_and_a_migration_does_not(relay, monkeypatch):
    ask("SELECT 1")
    with monkeypatch.context() as impatient:
        impatient.setattr(connections.Connection, "query_timeout_s", 0.2)
        with connections.no_query_timeout():
            ask("SELECT pg_sleep(0.4)")
        relay.forget()
        with pytest.raises(db.OperationalError, match=r"no answer in 0\.2 s"):
            ask("SELECT 1")
    connection.close()
    assert ask("SELECT 2") == (2,)


def test_a_sync_listener_detects_a_lost_connection(relay, direct):
    with contextlib.closing(pg_listener.PgListener("bell")) as listener:
        assert list(listener.wait(0)) == [pg_listener.CONNECTED]
        relay.forget()
        with pytest.raises(psycopg.OperationalError):
            until(lambda: list(listener.wait(0.1)))
        assert list(listener.wait(0)) == [pg_listener.CONNECTED]
        direct.execute("NOTIFY bell, 'ring twice'")
        assert PgNotification("ring", "twice") in listener.wait(30)


def test_an_async_listener_detects_a_lost_connection(relay, direct):
    async def listen():
        async with asyncio.timeout(60), contextlib.aclosing(pg_listener.listen("bell")) as notifications:
            assert await anext(notifications) == pg_listener.CONNECTED
            relay.forget()
            assert await anext(notifications) == pg_listener.CONNECTED
            direct.execute("NOTIFY bell, 'ring twice'")
            assert await anext(notifications) == PgNotification("ring", "twice")

    asyncio.run(listen())

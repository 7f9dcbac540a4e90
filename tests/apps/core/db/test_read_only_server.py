"""Connections and listeners that meet a standby, or a primary that has been set to refuse writes."""

import asyncio
import contextlib

import psycopg
import pytest
from django import db
from django.db import connection

from apps.core.db import connections, raw_sql
from apps.core.db.connections import Connection, ReadOnlyServer
from apps.core.events import pg_listener
from apps.core.events.event_log import PgNotification
from controlplane.config.data_folder import DataFolder
from tests.support.servers.pgbouncer import pgbouncer
from tests.support.servers.standby import promote, run_sql, standby
from tests.support.waiting import until

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def server():
    with standby() as database:
        yield database


@pytest.fixture
def point_at(server, monkeypatch):
    """Return a function that changes the server to which Django and the listeners connect."""
    with monkeypatch.context() as patch:

        def point(host, port=5432):
            connection.close()
            patch.setitem(connection.settings_dict, "HOST", str(host))
            patch.setitem(connection.settings_dict, "PORT", port)

        patch.setattr(pg_listener, "_PING_INTERVAL_S", 1)
        yield point
        connection.close()
    connection.ensure_connection()  # this process then forgets that it met a read-only server


def refuse_writes(database):
    run_sql(database, "ALTER SYSTEM SET default_transaction_read_only = on")
    run_sql(database, "SELECT pg_reload_conf()")
    until(lambda: run_sql(database, "SHOW transaction_read_only") == [("on",)])


def socket_folder():
    return raw_sql.fetch_value("SHOW unix_socket_directories")


def test_a_standby_is_an_unavailable_database_until_it_is_promoted(server, point_at):
    point_at(server.sockets)
    with pytest.raises(db.OperationalError, match="read-only") as raised:
        raw_sql.execute("SELECT 1")
    assert "standby" in connections.unavailable_reason(raised.value)
    assert connections.found_read_only_server()
    promote(server)
    assert raw_sql.fetch_value("SELECT pg_is_in_recovery()") is False
    assert not connections.found_read_only_server()


def test_a_listener_logs_a_standby_once_and_listens_after_its_promotion(server, point_at, caplog):
    async def listen():
        async with asyncio.timeout(60), contextlib.aclosing(pg_listener.listen("bell")) as notifications:
            first = asyncio.ensure_future(anext(notifications))
            await asyncio.to_thread(until, lambda: caplog.records or first.done())
            assert not first.done()
            await asyncio.to_thread(promote, server)
            assert await first == pg_listener.CONNECTED
            run_sql(server, "NOTIFY bell, 'ring twice'")
            assert await anext(notifications) == PgNotification("ring", "twice")

    point_at(server.sockets)
    asyncio.run(listen())
    lost, resumed = caplog.messages
    assert "LISTEN bell stopped" in lost and "read-only" in lost
    assert resumed == "LISTEN bell has resumed."


def test_listeners_reconnect_after_an_error_that_is_not_an_outage(monkeypatch, caplog):
    async def listen():
        async with asyncio.timeout(60), contextlib.aclosing(pg_listener.listen("bell", may_poll=True)) as notifications:
            assert [await anext(notifications), await anext(notifications)] == [pg_listener.CONNECTED] * 2

    monkeypatch.setattr(pg_listener, "EVENT_AND_CONNECTION_COUNTS", "SELECT 1 / 0")
    asyncio.run(listen())
    [logged_once] = caplog.messages
    assert "division by zero" in logged_once
    with contextlib.closing(pg_listener.PgListener("bell", may_poll=True)) as listener:
        with pytest.raises(psycopg.OperationalError, match="SQLSTATE 22012"):
            list(listener.wait(0))
        assert next(listener.wait(0)) == pg_listener.CONNECTED


def test_of_several_hosts_the_writable_one_is_used(server, point_at):
    primary = DataFolder.current().sockets
    point_at(f"{server.path},{server.sockets}")
    with pytest.raises(db.OperationalError, match=r"read-only.* At another host: .*No such file"):
        socket_folder()
    point_at(f"{server.path},{server.sockets},{primary}")  # nothing listens at the first
    assert socket_folder() == str(primary)
    with contextlib.closing(pg_listener.PgListener("bell")) as listener:
        assert list(listener.wait(0)) == [pg_listener.CONNECTED]


def test_open_connections_leave_a_primary_that_turns_read_only(server, point_at):
    promote(server)
    new_primary = DataFolder.current().sockets
    point_at(f"{server.sockets},{new_primary}")
    with (
        Connection.connect(**connection.get_connection_params(), autocommit=True) as writer,
        contextlib.closing(pg_listener.PgListener("bell")) as listener,
    ):
        assert list(listener.wait(0)) == [pg_listener.CONNECTED]
        assert socket_folder() == str(server.sockets)
        refuse_writes(server)

        with pytest.raises(ReadOnlyServer):
            until(lambda: writer.execute("DELETE FROM core_event") is None)
        assert writer.closed
        with pytest.raises(db.OperationalError, match="read-only"):
            until(lambda: socket_folder() is None)
        connection.close()
        assert socket_folder() == str(new_primary)
        with pytest.raises(ReadOnlyServer):
            until(lambda: list(listener.wait(0.1)))
        assert list(listener.wait(0)) == [pg_listener.CONNECTED]


def test_a_promotion_is_noticed_through_pgbouncer(server, point_at):
    with pgbouncer(server) as port:
        point_at("127.0.0.1", port)
        with pytest.raises(db.OperationalError, match="read-only"):
            raw_sql.execute("SELECT 1")
        others = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        until(lambda: not run_sql(server, others))  # PgBouncer keeps no connection to the standby
        promote(server)
        assert raw_sql.fetch_value("SELECT pg_is_in_recovery()") is False

"""Connections through Debian's PgBouncer."""

import asyncio
import contextlib
import itertools

import psycopg
import pytest
from django import db
from django.db import connection

from apps.core.db import pooler_check, raw_sql
from apps.core.db.connections import AsyncConnection
from apps.core.errors import Invalid
from controlplane.config.data_folder import DataFolder
from tests.support.servers.pgbouncer import pgbouncer

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def through_pgbouncer(settings, monkeypatch):
    """Return a function that starts PgBouncer, and points Django at it with the options that such a URL gets."""
    settings.ONE_MACHINE = False
    database = DataFolder.current()
    with contextlib.ExitStack() as stack:

        def start(query="", **pgbouncer_settings):
            port = stack.enter_context(pgbouncer(database, **pgbouncer_settings))
            patch = stack.enter_context(monkeypatch.context())
            patch.setenv("LOADLINE_DATABASE_URL", f"postgres://loadline@127.0.0.1:{port}/postgres?{query}")
            entry = DataFolder.current().database_settings()
            entry["OPTIONS"] = connection.settings_dict["OPTIONS"] | entry["OPTIONS"]
            for key in ("HOST", "PORT", "OPTIONS"):
                patch.setitem(connection.settings_dict, key, entry[key])
            connection.close()
            stack.callback(connection.close)

        yield start


SETTINGS = "SELECT current_setting('idle_in_transaction_session_timeout'), current_setting('work_mem')"


def test_session_settings_and_prepared_statements_work_on_a_reused_server_connection(through_pgbouncer):
    through_pgbouncer("options=-c%20work_mem%3D9MB", default_pool_size=1)
    backends = set()
    for _ in range(3):
        assert {raw_sql.fetch_all(SETTINGS, [])[0] for _ in range(7)} == {("10s", "9MB")}
        assert raw_sql.fetch_value("SELECT count(*) FROM pg_prepared_statements") == 1
        assert raw_sql.fetch_value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == 0
        raw_sql.execute("SELECT pg_advisory_lock(1)")
        backends.add(raw_sql.fetch_value("SELECT pg_backend_pid()"))
        connection.close()
    assert len(backends) == 1


def test_pgoptions_apply_to_an_async_connection(through_pgbouncer, monkeypatch):
    async def read_settings():
        parameters = connection.get_connection_params() | {"cursor_factory": None}
        async with await AsyncConnection.connect(**parameters) as client:
            return await (await client.execute(SETTINGS)).fetchone()

    monkeypatch.setenv("PGOPTIONS", "-c work_mem=7MB -c idle_in_transaction_session_timeout=1min")
    through_pgbouncer()
    assert asyncio.run(read_settings()) == ("1min", "7MB")


def test_a_setting_that_postgresql_refuses_is_named(through_pgbouncer):
    through_pgbouncer("options=-c%20work_men%3D9MB")
    with pytest.raises(db.OperationalError, match=r"`options` or PGOPTIONS was refused.*work_men"):
        raw_sql.execute("SELECT 1")


def test_a_full_pool_is_reported_with_the_fix(through_pgbouncer):
    through_pgbouncer("connect_timeout=2", default_pool_size=1)
    with psycopg.connect(**connection.get_connection_params() | {"options": ""}) as occupant:
        occupant.execute("SELECT 1")
        with pytest.raises(db.OperationalError, match="raise its default_pool_size"):
            raw_sql.execute("SELECT 1")


def test_a_direct_connection_and_session_mode_are_accepted(through_pgbouncer):
    assert pooler_check.require_session_mode() is None
    through_pgbouncer()
    assert pooler_check.require_session_mode() is None
    assert raw_sql.fetch_value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == 0


@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize("pool", [{}, {"default_pool_size": 1}, {"server_round_robin": 1}], ids=str)
def test_other_pool_modes_are_refused_with_the_fix(through_pgbouncer, mode, pool):
    through_pgbouncer(pool_mode=mode, **pool)
    with pytest.raises(Invalid, match="set pool_mode = session"):
        pooler_check.require_session_mode()


@pytest.mark.parametrize("mode", ["transaction", "statement"])
def test_a_busy_pooler_whose_process_ids_look_like_sessions_is_refused(through_pgbouncer, monkeypatch, mode):
    pids = itertools.chain([1, 1, 1], itertools.repeat(2))
    monkeypatch.setattr(pooler_check, "_backend_pid", lambda _: next(pids))
    monkeypatch.setattr(pooler_check, "_WAIT_S", 0.5)
    through_pgbouncer(pool_mode=mode)
    with pytest.raises(Invalid, match="set pool_mode = session"):
        pooler_check.require_session_mode()


def test_a_pooler_that_does_not_reset_sessions_is_refused_with_the_fix(through_pgbouncer, monkeypatch):
    monkeypatch.setattr(pooler_check, "_WAIT_S", 2)
    through_pgbouncer(server_reset_query="")
    with pytest.raises(Invalid, match="set server_reset_query = DISCARD ALL"):
        pooler_check.require_session_mode()

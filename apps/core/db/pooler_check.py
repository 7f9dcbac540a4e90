"""Refuse a connection pooler that does not give each client a PostgreSQL session of its own."""

import secrets
from typing import Any

from django.conf import settings
from django.db import connection
from psycopg import errors

from apps.core.db.connections import Connection
from apps.core.db.session_options import SessionOptions
from apps.core.errors import Invalid

_WAIT_S = 10
_NOT_SESSION_MODE = (
    "LOADLINE_DATABASE_URL leads to a connection pooler in transaction or statement mode. Loadline needs session mode, "
    "because it uses LISTEN, advisory locks and prepared statements. In PgBouncer, set pool_mode = session for this "
    "database, or connect to PostgreSQL directly."
)
_NO_RESET = (
    "LOADLINE_DATABASE_URL leads to a connection pooler that does not reset a session when its client leaves, so locks "
    "and prepared statements would pass to the next client. In PgBouncer, set server_reset_query = DISCARD ALL."
)


def require_session_mode() -> None:
    """Raise Invalid, with the fix, if the database is behind a pooler that Loadline cannot work through."""
    if settings.ONE_MACHINE:
        return
    with _connect() as first:
        # A pooler makes up the process id that it reports at login.
        if _backend_pid(first) == first.info.backend_pid:
            return
        with _connect() as second:
            if not _have_own_sessions(first, second):
                raise Invalid(_NOT_SESSION_MODE)
            if not _closing_releases_locks(first, second):
                raise Invalid(_NO_RESET)


def _connect() -> Connection:
    parameters = connection.get_connection_params()
    # In transaction mode, settings and prepared statements would stay behind for the pooler's other clients.
    options = SessionOptions.parse(parameters.get("options", "")).startup
    overrides: dict[str, Any] = {"options": options, "prepare_threshold": None, "autocommit": True}
    return Connection.connect(**parameters | overrides)


def _backend_pid(client: Connection) -> int:
    [(pid,)] = client.execute("SELECT pg_backend_pid()")
    return int(pid)


def _have_own_sessions(first: Connection, second: Connection) -> bool:
    # An idle pooler gives the same server connection to both clients, or a different one to each statement.
    pids = [_backend_pid(client) for client in (first, first, second)]
    if pids[0] != pids[1] or pids[1] == pids[2]:
        return False
    # A busy one may pass that by chance. But only in session mode does an idle client receive a notification.
    first.execute("LISTEN loadline_pooler_check")
    second.execute("NOTIFY loadline_pooler_check")
    is_received = bool(list(first.notifies(timeout=_WAIT_S, stop_after=1)))
    first.execute("UNLISTEN *")  # if an outage kept the notification away, this raises OperationalError
    return is_received


def _closing_releases_locks(first: Connection, second: Connection) -> bool:
    lock = secrets.randbits(63)
    first.execute("SELECT pg_advisory_lock(%s)", [lock])
    first.close()
    try:
        with second.transaction():
            second.execute("SELECT set_config('lock_timeout', %s, true)", [f"{_WAIT_S}s"])
            second.execute("SELECT pg_advisory_xact_lock(%s)", [lock])
    except errors.LockNotAvailable:
        return False
    return True

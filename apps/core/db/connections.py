"""PostgreSQL connections that accept only a writable server, and time out if it stops responding.

TCP keepalives detect a dead machine, but not a frozen server, or one lost behind a proxy that still acknowledges
packets.

A query checks that the server is writable. libpq's `target_session_attrs` cannot: PgBouncer caches what a server
reported at first, and still calls it a standby after its promotion.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, Self

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_attempts, conninfo_attempts_async, conninfo_to_dict, timeout_from_conninfo

from apps.core.db.session_options import SessionOptions

WEB_POOL_SIZE = 8
"""The maximum number of connections that one web process holds for requests."""
_LISTEN_WAKE_S = 60
"""By default psycopg wakes ten times a second to check for signals, which interrupt a wait anyway."""
_READ_ONLY_MESSAGE = "The database server is read-only: it is a standby, or default_transaction_read_only is on."
_READ_ONLY_MEMORY_S = 2
_SET_UP_SESSION = """
    SELECT current_setting('transaction_read_only')::boolean, count(set_config(name, value, false))
    FROM unnest(%s::text[], %s::text[]) AS setting (name, value)
"""

_read_only_until = -math.inf


class ReadOnlyServer(psycopg.OperationalError):
    """The server refuses writes. It is an OperationalError, so every caller treats it as an unavailable database."""

    def __init__(self, message: str = _READ_ONLY_MESSAGE) -> None:
        super().__init__(message)


def found_read_only_server() -> bool:
    """Return true if this process has just tried to connect, and the only server that responded was read-only."""
    return time.monotonic() < _read_only_until


def unavailable_reason(error: BaseException) -> str:
    """Return why the database is unavailable. The message has no address, so any HTTP client may see it."""
    cause = error.__cause__ or error  # Django wraps psycopg's exceptions in its own
    return _READ_ONLY_MESSAGE if isinstance(cause, ReadOnlyServer) else "The database is not answering."


def _reports_read_only(connection: psycopg.BaseConnection[Any]) -> bool:
    """Return true if the server has reported that it is read-only. The report comes with a result, at no cost."""
    return not connection.closed and connection.pgconn.parameter_status(b"default_transaction_read_only") == b"on"


def _close_if_turned_read_only(connection: "Connection | AsyncConnection") -> None:
    """Close the connection if its server has become read-only, or readers would stay on a former primary."""
    if connection.was_reported_writable and _reports_read_only(connection):
        connection.pgconn.finish()
        raise ReadOnlyServer


def _raise_if_unusable(connection: "Connection | AsyncConnection", error: psycopg.Error, started_at: float) -> None:
    """Close the connection and raise OperationalError, if a statement timed out or found the server read-only."""
    if isinstance(error, errors.ReadOnlySqlTransaction):
        connection.pgconn.finish()
        raise ReadOnlyServer from None
    if isinstance(error, errors.IdleInTransactionSessionTimeout):
        # For the caller this is a lost connection, but psycopg classifies it as an InternalError.
        raise psycopg.OperationalError(str(error)) from None
    timeout_s = connection.query_timeout_s
    is_late = timeout_s is not None and time.monotonic() - started_at >= timeout_s
    # psycopg's class for a timeout is private. Unlike an error from the server, it has no SQLSTATE.
    if is_late and isinstance(error, psycopg.OperationalError) and not error.sqlstate:
        connection.pgconn.finish()
        raise psycopg.OperationalError(f"no answer in {timeout_s:g} s") from None


class _ConnectState:
    """The state of one call to `connect`, which tries each host until one is writable."""

    def __init__(self, conninfo: str, parameters: dict[str, Any]) -> None:
        merged = conninfo_to_dict(conninfo) | parameters
        options = SessionOptions.parse(str(merged.get("options") or ""))
        self.autocommit = bool(merged.get("autocommit"))
        # Even when empty, `options` keeps libpq from sending PGOPTIONS.
        self.parameters: Any = merged | {"options": options.startup, "autocommit": True}
        self.settings = [list(options.settings), list(options.settings.values())]
        self._failures: list[psycopg.OperationalError] = []

    @contextlib.contextmanager
    def try_host(self) -> Iterator[None]:
        """Record the failure of one host, so that the next can be tried."""
        global _read_only_until
        try:
            yield
        except psycopg.OperationalError as error:
            self._failures.append(error)
        else:
            _read_only_until = -math.inf

    @contextlib.contextmanager
    def setting_up(self, connection: "Connection | AsyncConnection") -> Iterator[None]:
        """Apply `connect_timeout` to the first statement, and close the connection if that statement fails."""
        connection.query_timeout_s = timeout_from_conninfo(self.parameters)
        try:
            yield
        except BaseException as error:
            is_lost = connection.closed
            connection.pgconn.finish()
            if isinstance(error, ReadOnlyServer) or not isinstance(error, psycopg.Error):
                raise
            if is_lost:
                advice = "If this is PgBouncer, check that it reaches PostgreSQL, and raise its default_pool_size."
                cause = str(error).partition("\n")[0]
                raise psycopg.OperationalError(f"the login succeeded, but no query did ({cause}). {advice}") from None
            raise psycopg.OperationalError(f"a setting in `options` or PGOPTIONS was refused: {error}") from None
        finally:
            del connection.query_timeout_s
        connection.was_reported_writable = not _reports_read_only(connection)

    def build_error(self) -> psycopg.OperationalError:
        """Return the error to raise once every host has failed."""
        global _read_only_until
        others = [str(error) for error in self._failures if not isinstance(error, ReadOnlyServer)]
        if len(others) == len(self._failures):
            return psycopg.OperationalError("\n".join(others))
        _read_only_until = time.monotonic() + _READ_ONLY_MEMORY_S
        return ReadOnlyServer(" At another host: ".join([_READ_ONLY_MESSAGE, *others]))


class Connection(psycopg.Connection[Any]):
    query_timeout_s: float | None = 15
    """The timeout of each statement. It is longer than a frozen process can hold a lock."""
    was_reported_writable = False
    """False after connecting only if PgBouncer has replayed an outdated parameter status."""

    @classmethod
    def connect(cls, conninfo: str = "", **parameters: Any) -> Self:
        """Connect to the first writable host, and apply the settings in `options` there. That takes one statement."""
        state = _ConnectState(conninfo, parameters)
        for host in conninfo_attempts(state.parameters):
            with state.try_host():
                connection = super().connect(**host)  # type: ignore[arg-type]
                with state.setting_up(connection):
                    [(is_read_only, _)] = connection.execute(_SET_UP_SESSION, state.settings, prepare=False)
                    if is_read_only:
                        # PgBouncer drops a server connection that is left in a transaction, and does not reuse it.
                        connection.execute("BEGIN")
                        raise ReadOnlyServer
                connection.autocommit = state.autocommit
                return connection
        raise state.build_error()

    def wait(self, gen: Any, **options: Any) -> Any:  # type: ignore[override]
        _close_if_turned_read_only(self)
        if "timeout" in options:  # a wait for notifications, in which silence is normal
            return super().wait(gen, interval=_LISTEN_WAKE_S, **options)
        started_at = time.monotonic()
        try:
            return super().wait(gen, timeout=self.query_timeout_s, **options)
        except psycopg.Error as error:
            _raise_if_unusable(self, error, started_at)
            raise


class AsyncConnection(psycopg.AsyncConnection[Any]):
    query_timeout_s = Connection.query_timeout_s
    was_reported_writable = False

    @classmethod
    async def connect(cls, conninfo: str = "", **parameters: Any) -> Self:
        """Do what `Connection.connect` does, on an event loop."""
        state = _ConnectState(conninfo, parameters)
        for host in await conninfo_attempts_async(state.parameters):
            with state.try_host():
                connection = await super().connect(**host)  # type: ignore[arg-type]
                with state.setting_up(connection):
                    cursor = await connection.execute(_SET_UP_SESSION, state.settings, prepare=False)
                    [(is_read_only, _)] = await cursor.fetchall()
                    if is_read_only:
                        await connection.execute("BEGIN")
                        raise ReadOnlyServer
                await connection.set_autocommit(state.autocommit)
                return connection
        raise state.build_error()

    async def wait(self, gen: Any, **options: Any) -> Any:  # type: ignore[override]
        _close_if_turned_read_only(self)
        if "timeout" in options:
            return await super().wait(gen, interval=_LISTEN_WAKE_S, **options)
        started_at = time.monotonic()
        try:
            return await super().wait(gen, timeout=self.query_timeout_s, **options)
        except psycopg.Error as error:
            _raise_if_unusable(self, error, started_at)
            raise


@contextlib.contextmanager
def no_query_timeout() -> Iterator[None]:
    """Disable the statement timeout in the whole process. Use it for migrations, which may take long."""
    previous, Connection.query_timeout_s = Connection.query_timeout_s, None
    try:
        yield
    finally:
        Connection.query_timeout_s = previous

"""Receive PostgreSQL notifications on a dedicated connection, which reconnects after a restart or a failover."""

import asyncio
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

import psycopg
from django.db import connection
from psycopg import sql

from apps.core.db.connections import AsyncConnection, Connection
from apps.core.db.outages import RETRY_DELAY_S, OutageLog
from apps.core.events import poll_fallback
from apps.core.events.event_log import PgNotification
from apps.core.sql import EVENT_AND_CONNECTION_COUNTS

CONNECTED = PgNotification("connected", "")
"""Yielded first on every new connection. Earlier notifications are lost, so the caller must read the tables."""
POLL = PgNotification("poll", "")
"""Yielded instead of notifications while traffic is high, if `may_poll` is set. The caller must read the tables."""
_UNLISTEN = sql.SQL("UNLISTEN *")
_PING_INTERVAL_S = 5
"""How often a listener checks its connection with a query, and the timeout of that query."""


def _get_connection_params() -> dict[str, Any]:
    parameters = connection.get_connection_params()
    del parameters["cursor_factory"]
    return parameters | {"autocommit": True}


def _build_listen(channel: str) -> sql.Composed:
    return sql.SQL("LISTEN {}").format(sql.Identifier(channel))


def _get_poll_delay_s() -> float:
    return poll_fallback.POLL_INTERVAL_S * random.uniform(0.5, 1.5)


async def listen(channel: str, *, may_poll: bool = False) -> AsyncIterator[PgNotification]:
    """Yield the channel's notifications for ever. After any database error, log it and reconnect."""
    outage = OutageLog(f"LISTEN {channel}")
    while True:
        try:
            async with await AsyncConnection.connect(**_get_connection_params()) as listener:
                listener.query_timeout_s = _PING_INTERVAL_S
                await listener.execute(_build_listen(channel))
                yield CONNECTED
                traffic = poll_fallback.TrafficMonitor()
                while True:
                    cursor = await listener.execute(EVENT_AND_CONNECTION_COUNTS if may_poll else "")
                    outage.recovered()
                    if may_poll and traffic.update(await cursor.fetchall()):
                        await listener.execute(_UNLISTEN if traffic.should_poll else _build_listen(channel))
                        yield POLL
                    if traffic.should_poll:
                        for _ in range(round(_PING_INTERVAL_S / poll_fallback.POLL_INTERVAL_S)):
                            await asyncio.sleep(_get_poll_delay_s())
                            yield POLL
                    else:
                        async for notification in listener.notifies(timeout=_PING_INTERVAL_S):
                            yield PgNotification.parse(notification.payload)
        except psycopg.Error as error:
            outage.failed(error)
            await asyncio.sleep(RETRY_DELAY_S)


class PgListener:
    """The synchronous equivalent of `listen`."""

    def __init__(self, channel: str, *, may_poll: bool = False) -> None:
        self._channel, self._may_poll = channel, may_poll
        self._connection: Connection | None = None
        self._traffic = poll_fallback.TrafficMonitor()
        self._ping_at = 0.0
        self._received: deque[PgNotification] = deque()

    def wait(self, timeout_s: float) -> Iterator[PgNotification]:
        """Yield notifications as they arrive, until the timeout.

        After any database error it raises OperationalError, for the caller to log. The next call reconnects.
        """
        try:
            yield from self._wait(timeout_s)
        except psycopg.Error as error:
            self.close()
            if isinstance(error, psycopg.OperationalError):
                raise
            raise psycopg.OperationalError(f"LISTEN {self._channel} failed with SQLSTATE {error.sqlstate}") from None

    def _wait(self, timeout_s: float) -> Iterator[PgNotification]:
        if self._connection is None or self._connection.closed:
            self._connection = Connection.connect(**_get_connection_params())
            self._traffic = poll_fallback.TrafficMonitor()
            self._connection.query_timeout_s = _PING_INTERVAL_S
            self._connection.execute(_build_listen(self._channel))
            yield CONNECTED
        if time.monotonic() >= self._ping_at:
            cursor = self._connection.execute(EVENT_AND_CONNECTION_COUNTS if self._may_poll else "")
            self._ping_at = time.monotonic() + _PING_INTERVAL_S
            if self._may_poll and self._traffic.update(cursor.fetchall()):
                self._connection.execute(_UNLISTEN if self._traffic.should_poll else _build_listen(self._channel))
                yield POLL
        deadline = time.monotonic() + timeout_s
        yield from self._pop_received()
        if self._traffic.should_poll:
            while (left_s := deadline - time.monotonic()) > 0:
                time.sleep(min(left_s, _get_poll_delay_s()))
                yield POLL
            return
        while True:
            # Buffer the whole batch: psycopg drops the rest of it if the caller stops at one notification.
            arrived = self._connection.notifies(timeout=max(0, deadline - time.monotonic()), stop_after=1)
            self._received.extend(PgNotification.parse(notification.payload) for notification in arrived)
            yield from self._pop_received()
            if time.monotonic() >= deadline:
                return

    def _pop_received(self) -> Iterator[PgNotification]:
        while self._received:
            yield self._received.popleft()

    def close(self) -> None:
        if self._connection:
            with suppress(psycopg.Error):
                self._connection.close()

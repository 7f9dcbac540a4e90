"""LISTEN, on a connection of its own that outlives a restart of the database, or a network that has lost it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

import psycopg
from django.db import connection
from psycopg import sql

from apps.core.connections import AsyncConnection, Connection
from apps.core.events import Hint

logger = logging.getLogger(__name__)

CONNECTED = Hint("connected", "")
"""Comes first on every new connection: whatever was sent before it is lost, so look at the tables."""
_RECONNECT_S = 0.5
_PING_S = 5
"""A listener cannot tell a quiet database from a lost one, so it asks this often, and waits as long for the answer."""


def _parameters() -> dict[str, Any]:
    parameters = connection.get_connection_params()
    del parameters["cursor_factory"]
    return parameters | {"autocommit": True}


def _listen(channel: str) -> sql.Composed:
    return sql.SQL("LISTEN {}").format(sql.Identifier(channel))


async def hints(channel: str) -> AsyncIterator[Hint]:
    while True:
        try:
            async with await AsyncConnection.connect(**_parameters()) as listener:
                listener.patience_s = _PING_S
                await listener.execute(_listen(channel))
                yield CONNECTED
                while True:
                    async for notification in listener.notifies(timeout=_PING_S):
                        yield Hint.parse(notification.payload)
                    await listener.execute("")
        except psycopg.OperationalError as error:
            logger.info("Not listening on %s: %s", channel, error)
            await asyncio.sleep(_RECONNECT_S)


class Doorbell:
    """The same for code without an event loop."""

    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._listener: Connection | None = None
        self._ping_at = 0.0

    def wait(self, timeout_s: float) -> Iterator[Hint]:
        """Gives hints as they come, until the time is up. Raises OperationalError while the database is away."""
        if self._listener is None or self._listener.closed:
            self._listener = Connection.connect(**_parameters())
            self._listener.patience_s = _PING_S
            self._listener.execute(_listen(self._channel))
            yield CONNECTED
        if time.monotonic() >= self._ping_at:
            self._listener.execute("")
            self._ping_at = time.monotonic() + _PING_S
        for notification in self._listener.notifies(timeout=timeout_s):
            yield Hint.parse(notification.payload)

    def close(self) -> None:
        if self._listener:
            with suppress(psycopg.Error):
                self._listener.close()

"""LISTEN, on a connection of its own that outlives a restart of the database."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

import psycopg
from django.db import connection
from psycopg import sql

from apps.core.events import Hint

logger = logging.getLogger(__name__)

CONNECTED = Hint("connected", "")
"""Comes first on every new connection: whatever was sent before it is lost, so look at the tables."""
_RECONNECT_S = 0.5


def _parameters() -> dict[str, Any]:
    parameters = connection.get_connection_params()
    del parameters["cursor_factory"]
    # An idle listener sends nothing, so only keepalives reveal a peer that has gone.
    return parameters | {"autocommit": True, "keepalives_idle": 10, "keepalives_interval": 2, "keepalives_count": 3}


def _listen(channel: str) -> sql.Composed:
    return sql.SQL("LISTEN {}").format(sql.Identifier(channel))


async def hints(channel: str) -> AsyncIterator[Hint]:
    while True:
        try:
            async with await psycopg.AsyncConnection.connect(**_parameters()) as listener:
                await listener.execute(_listen(channel))
                yield CONNECTED
                async for notification in listener.notifies():
                    yield Hint.parse(notification.payload)
        except psycopg.OperationalError as error:
            logger.info("Not listening on %s: %s", channel, error)
            await asyncio.sleep(_RECONNECT_S)


class Doorbell:
    """The same for code without an event loop."""

    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._listener: psycopg.Connection | None = None

    def wait(self, timeout_s: float) -> Iterator[Hint]:
        """Gives hints as they come, until the time is up. Raises OperationalError while the database is away."""
        if self._listener is None or self._listener.closed:
            self._listener = psycopg.connect(**_parameters())
            self._listener.execute(_listen(self._channel))
            yield CONNECTED
        for notification in self._listener.notifies(timeout=timeout_s):
            yield Hint.parse(notification.payload)

    def close(self) -> None:
        if self._listener:
            with suppress(psycopg.Error):
                self._listener.close()

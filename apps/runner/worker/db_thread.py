"""Run ORM calls on a separate thread, so that they do not block the event loop that drives the browser."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from django import db

P = ParamSpec("P")
T = TypeVar("T")

RETRY_DELAY_S = 0.5


class DatabaseUnavailable(Exception):
    """The call failed for a reason that reconnecting may fix, so the caller may retry."""


class DatabaseThread:
    """A single thread, so the worker has one connection and its calls run in order."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "database")

    async def __call__(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        def call() -> T:
            try:
                return function(*args, **kwargs)
            # NotSupportedError comes from a prepared statement whose table was migrated. Reconnecting fixes it.
            except (db.OperationalError, db.InterfaceError, db.InternalError, db.NotSupportedError) as error:
                db.connection.close()
                raise DatabaseUnavailable from error

        return await asyncio.get_running_loop().run_in_executor(self._thread, contextvars.copy_context().run, call)

    def close(self) -> None:
        self._thread.submit(db.connections.close_all)
        self._thread.shutdown()

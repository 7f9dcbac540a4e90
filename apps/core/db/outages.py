"""Logging a database outage once, and retrying until it ends."""

import contextlib
import logging
import time
from collections.abc import Iterator

import psycopg
from django import db

logger = logging.getLogger(__name__)

RETRY_DELAY_S = 0.5
UNAVAILABLE = (db.OperationalError, db.InterfaceError, psycopg.OperationalError, psycopg.InterfaceError)


class OutageLog:
    """Logs when an activity loses the database, when the type of error changes, and when the activity resumes."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._logged: set[type[BaseException]] = set()

    def failed(self, error: BaseException) -> None:
        cause = error.__cause__ or error  # Django wraps psycopg's exceptions in its own
        if type(cause) not in self._logged:
            self._logged.add(type(cause))
            logger.warning("%s stopped on a database error, and will retry: %s", self._activity, cause)

    def recovered(self) -> None:
        if self._logged:
            self._logged.clear()
            logger.warning("%s has resumed.", self._activity)

    @contextlib.contextmanager
    def retrying(self, errors: tuple[type[Exception], ...] = UNAVAILABLE) -> Iterator[None]:
        """Wrap one pass of a loop. After one of `errors`, log it, drop Django's connection, pause and carry on."""
        try:
            yield
        except errors as error:
            self.failed(error)
            db.connection.close()
            time.sleep(RETRY_DELAY_S)
        else:
            self.recovered()

"""Retry the steps of a worker's startup until the database and the storage are available."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from django import db

from apps.core.db.outages import UNAVAILABLE
from apps.core.errors import DatabaseNotSetUp
from apps.core.storage.errors import StorageUnavailable

logger = logging.getLogger(__name__)

T = TypeVar("T")
_RETRY_DELAY_S = 1


def describe_database_error(error: Exception) -> str:
    return f"Cannot reach the database: {(str(error).splitlines() or [''])[0]}"


def retry_until_available(step: Callable[[], T]) -> T:
    """Call `step` until the database and the storage are available, and return its result. Log each cause once."""
    logged: set[str] = set()
    while True:
        try:
            return step()
        except UNAVAILABLE as error:
            kind, reason = "database", describe_database_error(error)
        except (DatabaseNotSetUp, StorageUnavailable) as refusal:
            kind, reason = type(refusal).__name__, str(refusal)
        if kind not in logged:
            logged.add(kind)
            logger.warning("Waiting to join. %s", reason)
        db.connection.close()
        time.sleep(_RETRY_DELAY_S)

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connection


@contextmanager
def no_prepared_statements() -> Iterator[None]:
    """For lists. A prepared statement soon gets one plan for all values, which walks the whole table for a rare one."""
    connection.ensure_connection()
    raw = connection.connection
    threshold, raw.prepare_threshold = raw.prepare_threshold, None
    try:
        yield
    finally:
        raw.prepare_threshold = threshold

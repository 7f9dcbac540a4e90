"""Avoid PostgreSQL's generic plans for queries whose best plan depends on their parameters."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connection


@contextmanager
def no_prepared_statements() -> Iterator[None]:
    """Disable prepared statements. For a filtered list, their generic plan scans the whole table for a rare value."""
    connection.ensure_connection()
    raw = connection.connection
    threshold, raw.prepare_threshold = raw.prepare_threshold, None
    try:
        yield
    finally:
        raw.prepare_threshold = threshold

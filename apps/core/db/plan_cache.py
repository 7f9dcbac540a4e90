"""Avoid PostgreSQL's generic plans for queries whose best plan depends on their parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connection
from django.db.models import QuerySet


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


def has_rows(queryset: QuerySet[Any]) -> bool:
    """Return `queryset.exists()`, planned for its actual parameters. Use it for a check that is polled.

    The generic plan of `state = $1 LIMIT 1` cannot use a partial index, so it scans the whole table if no row matches.
    """
    with no_prepared_statements():
        return queryset.exists()

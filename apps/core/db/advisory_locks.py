"""PostgreSQL advisory locks, for changes that have no single row to lock."""

from apps.core.db import raw_sql


def acquire(name: str) -> None:
    """Wait for the named lock, and hold it until the transaction ends."""
    raw_sql.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [name])


def try_acquire(name: str) -> bool:
    """Take the named lock until the transaction ends, or return false if another session holds it."""
    return bool(raw_sql.fetch_value("SELECT pg_try_advisory_xact_lock(hashtextextended(%s, 0))", [name]))

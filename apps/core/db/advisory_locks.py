from apps.core.db import raw_sql


def acquire(name: str) -> None:
    """Takes a fleet-wide lock until the transaction ends, for a change that has no one row to lock."""
    raw_sql.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [name])


def try_acquire(name: str) -> bool:
    """The same, unless someone else has it."""
    return bool(raw_sql.fetch_value("SELECT pg_try_advisory_xact_lock(hashtextextended(%s, 0))", [name]))

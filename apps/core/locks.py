from apps.core import records


def acquire(name: str) -> None:
    """Takes a fleet-wide lock until the transaction ends, for a change that has no one row to lock."""
    records.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [name])


def try_acquire(name: str) -> bool:
    """The same, unless someone else has it."""
    return bool(records.fetch_value("SELECT pg_try_advisory_xact_lock(hashtextextended(%s, 0))", [name]))

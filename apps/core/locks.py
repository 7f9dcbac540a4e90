from apps.core import records


def hold(name: str) -> None:
    """Takes a fleet-wide lock until the transaction ends, for a change that has no one row to lock."""
    records.run("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [name])


def try_to_hold(name: str) -> bool:
    """The same, unless someone else has it."""
    return bool(records.value("SELECT pg_try_advisory_xact_lock(hashtextextended(%s, 0))", [name]))

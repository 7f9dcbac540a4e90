"""The sign of a restore that has not ended. Every command looks for it, so this imports nothing heavy."""

from apps.core import records

TABLE = "loadline_unfinished_restore"


def exists() -> bool:
    return bool(records.fetch_value("SELECT to_regclass(%s) IS NOT NULL", [TABLE]))

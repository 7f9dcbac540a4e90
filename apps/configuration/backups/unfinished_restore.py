"""The sign of a restore that has not ended. Every command looks for it, so this imports nothing heavy."""

from apps.core.db import raw_sql

TABLE = "loadline_unfinished_restore"


def exists() -> bool:
    return bool(raw_sql.fetch_value("SELECT to_regclass(%s) IS NOT NULL", [TABLE]))

"""Detect an unfinished restore. Every command checks for one, so this module imports nothing heavy."""

from apps.core.db import raw_sql

TABLE = "loadline_unfinished_restore"


def exists() -> bool:
    return bool(raw_sql.fetch_value("SELECT to_regclass(%s) IS NOT NULL", [TABLE]))

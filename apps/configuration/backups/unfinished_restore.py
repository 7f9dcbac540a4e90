"""Detect an unfinished restore. Every command checks for one, so this module imports nothing heavy."""

from apps.configuration import sql
from apps.core.db import raw_sql


def exists() -> bool:
    return bool(raw_sql.fetch_value(sql.JOURNAL_EXISTS))

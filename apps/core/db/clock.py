"""The database's clock, which every host shares."""

from datetime import datetime

from apps.core.db import raw_sql


def now() -> datetime:
    timestamp: datetime = raw_sql.fetch_value("SELECT statement_timestamp()", [])
    return timestamp

"""The database's clock, which every host shares."""

from datetime import datetime

from apps.core import records


def now() -> datetime:
    at: datetime = records.fetch_all("SELECT statement_timestamp()", [])[0][0]
    return at

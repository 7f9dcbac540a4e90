"""Validating cron expressions and computing their next time. No database access."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

_FORMAT_HINT = (
    "Must be five fields: minute, hour, day of the month, month and day of the week, as in `30 6 * * MON-FRI`."
)


def validate(expression: str) -> str:
    # The library also takes a sixth field for seconds, and then treats daylight saving differently.
    if len(expression.split()) != 5:
        raise ValueError(_FORMAT_HINT)
    try:
        if get_next_time(expression, "UTC", datetime.now(UTC)) is None:
            raise ValueError("No date ever matches this.")
    except CronSimError as error:
        raise ValueError(f"{error}. {_FORMAT_HINT}") from None
    return " ".join(expression.split())


def get_next_time(expression: str, timezone: str, moment: datetime) -> datetime | None:
    times = (time.astimezone(UTC) for time in CronSim(expression, moment.astimezone(ZoneInfo(timezone))))
    # In the second pass of an hour that daylight saving repeats, the library returns a time from the first pass.
    return next((time for time in times if time > moment), None)

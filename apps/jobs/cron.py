"""When a cron expression is next due. Pure."""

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
    times = (it.astimezone(UTC) for it in CronSim(expression, moment.astimezone(ZoneInfo(timezone))))
    # Asked during the second pass of a repeated hour, the library offers a time of the first, which has been.
    return next((it for it in times if it > moment), None)

"""When a cron expression is next due. Pure."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

_FORM = "Must be five fields: minute, hour, day of the month, month and day of the week, as in `30 6 * * MON-FRI`."


def checked(expression: str) -> str:
    # The library also takes a sixth field for seconds, and then treats daylight saving differently.
    if len(expression.split()) != 5:
        raise ValueError(_FORM)
    try:
        if next_after(expression, "UTC", datetime.now(UTC)) is None:
            raise ValueError("No date ever matches this.")
    except CronSimError as error:
        raise ValueError(f"{error}. {_FORM}") from None
    return " ".join(expression.split())


def next_after(expression: str, timezone: str, moment: datetime) -> datetime | None:
    times = (it.astimezone(UTC) for it in CronSim(expression, moment.astimezone(ZoneInfo(timezone))))
    # Asked during the second pass of a repeated hour, the library offers a time of the first, which has been.
    return next((it for it in times if it > moment), None)

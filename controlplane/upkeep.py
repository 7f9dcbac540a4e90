"""The periodic work of the apps that the agent cannot import."""

from apps.capacity import measurements, staleness
from apps.runner.chores import Timetable

TIMETABLE: Timetable = {measurements.end_abandoned: 2, staleness.review: 10}


def mind() -> None:
    """The part that web does too, since the host that is gone may have been the only one."""
    measurements.end_abandoned()

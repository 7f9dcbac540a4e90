"""Every span of time here is a number of readings, so one setting makes alerts and recoveries quicker or calmer."""

from datetime import timedelta

from django.conf import settings

EMERGENCY = 2
"""Past an emergency threshold for this long, a host has an incident."""
SUMMARY = 12
OBSERVATION = 12
"""A recovery is watched for at least this long. A response that has not helped in this time is not helping."""
CLEARING = 18
"""An alert clears when its rule has not held for this long. It is more than the time between two summaries."""
TREND = 24
SUSTAINED = 36
"""An alert that has stood this long opens an incident."""
REPEAT = 180
RECENT = 720
"""How long readings are kept, a change counts as recent, and a condition that comes again counts as having returned."""


def to_seconds(readings: float) -> float:
    return float(settings.READING_PERIOD_S * readings)


def to_timedelta(readings: float) -> timedelta:
    return timedelta(seconds=to_seconds(readings))

"""Monitoring periods, counted in readings, so that `READING_PERIOD_S` scales all alerts and recoveries together."""

from datetime import timedelta

from django.conf import settings

EMERGENCY = 2
"""A host that is past an emergency threshold for this long gets an incident."""
SUMMARY = 12
OBSERVATION = 12
"""A recovery is observed for at least this long. A response that has not helped by then is escalated."""
CLEARING = 18
"""An alert clears when its rule has not matched for this long. It exceeds the time between two summaries."""
TREND = 24
SUSTAINED = 36
"""An alert that has been open this long opens an incident."""
REPEAT = 180
RECENT = 720
"""How long readings are kept, a change counts as recent, and a repeated condition counts as a recurrence."""


def to_seconds(readings: float) -> float:
    return float(settings.READING_PERIOD_S * readings)


def to_timedelta(readings: float) -> timedelta:
    return timedelta(seconds=to_seconds(readings))

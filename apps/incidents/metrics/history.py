"""Store and query the history of metrics: readings for an hour, and a summary of each minute for a week."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from django.db.models import Q, QuerySet

from apps.core.db import clock
from apps.incidents import periods
from apps.incidents.metrics import counters, histograms, snapshot
from apps.incidents.metrics.aggregates import Aggregate
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Reading, Scope

SUMMARY_RETENTION = timedelta(days=7)
GROUP_SUMMARY_RETENTION = timedelta(days=1)
MAX_POINTS = 240

Series = dict[tuple[str, str], list[Reading]]
"""Keyed by scope and subject, with the oldest reading first."""


def store_readings(fleet: FleetSnapshot, since: datetime) -> None:
    subjects = counters.consume_events()
    for key, gauges in snapshot.read_gauges(fleet).items():
        subjects[key].levels = gauges
    span_s = (fleet.at - since).total_seconds()
    Reading.objects.bulk_create(
        aggregate.to_reading(*key, fleet.at, span_s, is_summary=False) for key, aggregate in subjects.items()
    )


def store_summaries(since: datetime, until: datetime) -> None:
    """Store a summary of each subject's readings in the interval, and delete expired readings."""
    series = group_by_subject(Reading.objects.filter(is_summary=False, at__gt=since, at__lte=until))
    Reading.objects.bulk_create(
        Aggregate.from_readings(readings).to_reading(*key, until, (until - since).total_seconds(), is_summary=True)
        for key, readings in series.items()
    )
    Reading.objects.filter(is_summary=False, at__lt=until - periods.to_timedelta(periods.RECENT)).delete()
    Reading.objects.filter(is_summary=True, at__lt=until - SUMMARY_RETENTION).delete()
    Reading.objects.filter(is_summary=True, scope=Scope.GROUP, at__lt=until - GROUP_SUMMARY_RETENTION).delete()


def group_by_subject(readings: QuerySet[Reading]) -> Series:
    series: Series = defaultdict(list)
    for reading in readings.order_by("at"):
        series[reading.scope, reading.subject].append(reading)
    return series


def get_series_since(at: datetime, *scopes: Scope, summaries: bool = False) -> Series:
    return group_by_subject(Reading.objects.filter(is_summary=summaries, at__gt=at, scope__in=scopes))


def get_readings_between(scope: str, subject: str, start: datetime, end: datetime) -> list[Reading]:
    """Return a subject's readings at the finest resolution still stored, merged to at most MAX_POINTS."""
    stored = Reading.objects.filter(scope=scope, subject=subject, at__gt=start, at__lte=end)
    is_fine = start >= clock.now() - periods.to_timedelta(periods.RECENT - periods.SUMMARY)
    # The time since the last summary is covered only by readings.
    newest = None if is_fine else stored.filter(is_summary=True).order_by("at").values_list("at", flat=True).last()
    wanted = Q(is_summary=not is_fine) | Q(is_summary=False, at__gt=newest or start)
    readings = list(stored.filter(wanted).order_by("at"))
    if scope == Scope.CLASS:
        readings = list(_fill_idle_gaps(readings))
    if (size := math.ceil(len(readings) / MAX_POINTS)) <= 1:
        return readings
    return [_merge_readings(readings[index : index + size]) for index in range(0, len(readings), size)]


def _fill_idle_gaps(readings: Sequence[Reading]) -> Iterator[Reading]:
    """Insert empty readings where a class was idle. A gap in monitoring is already within the next reading's span."""
    for before, after in zip([None, *readings], readings, strict=False):
        began = after.at - timedelta(seconds=after.span_s)
        if before and (idle_s := (began - before.at).total_seconds()) > periods.to_seconds(1 / 2):
            first_s = min(idle_s / 2, before.span_s)
            for at, span_s in ((before.at + timedelta(seconds=first_s), first_s), (began, idle_s - first_s)):
                yield Reading(scope=after.scope, subject=after.subject, at=at, span_s=span_s)
        yield after


def _merge_readings(readings: Sequence[Reading]) -> Reading:
    last, span_s = readings[-1], sum(reading.span_s for reading in readings)
    return Aggregate.from_readings(readings).to_reading(last.scope, last.subject, last.at, span_s, is_summary=True)


def to_chart_point(reading: Reading) -> dict[str, float]:
    """Return the values that charts plot: the reading's gauges, rates and percentiles."""
    counts, values = reading.counts, {**reading.levels, "span_s": reading.span_s}
    if reading.scope == Scope.CLASS:
        values = dict.fromkeys(("running", "queued", "queue_age_s"), 0) | values
    for name, prefix in (("attempts_per_s", "attempts:"), ("refused_per_s", "refused:"), ("failed_per_s", "failed:")):
        values[name] = sum(times for counter, times in counts.items() if counter.startswith(prefix)) / reading.span_s
    values["jobs_per_s"] = counts.get("completed:succeeded", 0) / reading.span_s
    for phase in reading.phases.keys() & {"total", "close"}:
        values[f"{phase}_p95_s"] = histograms.get_percentile_s(reading.phases[phase], 0.95)
    return {"at": reading.at.timestamp(), **{name: round(value, 4) for name, value in values.items()}}

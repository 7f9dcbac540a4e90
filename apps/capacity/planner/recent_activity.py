"""Read the recent arrivals, queues and job times of a region's classes. Each query reads a bounded number of rows."""

from collections import defaultdict
from typing import Any, NamedTuple

from django.db.models import Count

from apps.capacity import sql
from apps.capacity.planner.demand import ARRIVAL_WINDOW_S, JobCounts
from apps.core.db import raw_sql
from apps.jobs.models import Lease

MAX_QUEUED_COUNTED = 10_000
"""The count of a class's queued jobs stops here."""
_SAMPLE_SIZE = 1000


class ClassHistory(NamedTuple):
    mean_s: float | None
    identity_share: float | None
    """The share of the class's latest jobs that named an identity."""
    identities: int


class ClassActivity(NamedTuple):
    traffic: dict[int | None, JobCounts]
    running_elsewhere: int
    """Jobs in other regions, which count against the same fleet-wide ceiling."""


def get_class_history(class_ids: list[int]) -> dict[int, ClassHistory]:
    rows = raw_sql.fetch_all(sql.CLASS_HISTORY, {"classes": class_ids, "sample": _SAMPLE_SIZE})
    return {class_id: ClassHistory(*row) for class_id, *row in rows}


def get_class_activity(region_id: int, class_ids: list[int]) -> dict[int, ClassActivity]:
    params: dict[str, Any] = {"classes": class_ids, "region": region_id}
    params |= {"sample": _SAMPLE_SIZE, "window": ARRIVAL_WINDOW_S, "max_counted": MAX_QUEUED_COUNTED}
    traffic: dict[int, dict[int | None, JobCounts]] = defaultdict(lambda: defaultdict(JobCounts))
    elsewhere: dict[int, int] = defaultdict(int)
    for statement, field in ((sql.ARRIVAL_RATES, "rate"), (sql.QUEUED_COUNTS, "queued")):
        for class_id, identity, value in raw_sql.fetch_all(statement, params):
            traffic[class_id][identity] = traffic[class_id][identity]._replace(**{field: value})
    leases = Lease.objects.filter(ended_at=None, job__trial_host=None)
    running = leases.values_list("job__workload_class", "job__identity", "job__region").annotate(Count("pk"))
    for class_id, identity, job_region_id, count in running:
        if job_region_id == region_id:
            traffic[class_id][identity] = traffic[class_id][identity]._replace(running=count)
        else:
            elsewhere[class_id] += count
    return {class_id: ClassActivity(dict(traffic[class_id]), elsewhere[class_id]) for class_id in class_ids}

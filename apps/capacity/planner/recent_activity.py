"""Read the recent arrivals, queues and job times of a region's classes. Each query reads a bounded number of rows."""

from collections import defaultdict
from typing import Any, NamedTuple

from apps.capacity.planner.demand import ARRIVAL_WINDOW_S, JobCounts
from apps.core.db import raw_sql

MAX_QUEUED_COUNTED = 10_000
"""The count of a class's queued jobs stops here."""
_SAMPLE_SIZE = 1000

# Attempts that still run count with their time so far, or a class of long jobs would have no time until one ended.
_HABITS = """
    SELECT class.id,
           (SELECT avg(held_s)::float FROM (
                SELECT extract(epoch FROM coalesce(finished_at, statement_timestamp()) - started_at) AS held_s
                FROM jobs_attempt WHERE counts_for_id = class.id ORDER BY started_at DESC LIMIT %(sample)s / 5) last),
           (SELECT avg((identity_id IS NOT NULL)::int)::float FROM (
                SELECT identity_id, trial_host_id
                -- Written so that only the class's own index will do. With `=`, a rare class walks every job's.
                FROM jobs_job WHERE workload_class_id = ANY(ARRAY[class.id])
                ORDER BY workload_class_id DESC, created_at DESC LIMIT %(sample)s) last
            WHERE trial_host_id IS NULL),
           (SELECT count(*) FROM identities_identity WHERE workload_class_id = class.id)
    FROM policies_workloadclass class WHERE class.id = ANY(%(classes)s)
"""
# A full sample covers less than the window, so its jobs are divided by the time that it does cover.
_ARRIVALS = """
    SELECT class.id, job.identity_id, (count(*) / min(job.span_s))::float
    FROM policies_workloadclass class, LATERAL (
        SELECT *, CASE WHEN count(*) OVER () < %(sample)s THEN %(window)s
                       ELSE greatest(1, extract(epoch FROM statement_timestamp() - min(created_at) OVER ()))
                  END AS span_s
        FROM (SELECT identity_id, region_id, trial_host_id, state, created_at, queued_at FROM jobs_job
              WHERE workload_class_id = class.id
                AND created_at > statement_timestamp() - make_interval(secs => %(window)s)
              ORDER BY created_at DESC LIMIT %(sample)s) last) job
    WHERE class.id = ANY(%(classes)s) AND job.region_id = %(region)s AND job.trial_host_id IS NULL
      AND job.state <> 'cancelled' AND job.queued_at <= statement_timestamp()
    GROUP BY 1, 2
"""
_QUEUED = """
    SELECT class.id, job.identity_id, count(*)
    FROM policies_workloadclass class, LATERAL (
        SELECT identity_id FROM jobs_job
        WHERE state = 'queued' AND trial_host_id IS NULL AND workload_class_id = class.id AND region_id = %(region)s
          AND queued_at <= statement_timestamp()
        ORDER BY queued_at LIMIT %(most)s) job
    WHERE class.id = ANY(%(classes)s) GROUP BY 1, 2
"""
_RUNNING = """
    SELECT job.workload_class_id, job.identity_id, job.region_id = %(region)s, count(*)
    FROM jobs_lease lease JOIN jobs_job job ON job.id = lease.job_id
    WHERE lease.ended_at IS NULL AND job.trial_host_id IS NULL GROUP BY 1, 2, 3
"""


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
    rows = raw_sql.fetch_all(_HABITS, {"classes": class_ids, "sample": _SAMPLE_SIZE})
    return {class_id: ClassHistory(*row) for class_id, *row in rows}


def get_class_activity(region_id: int, class_ids: list[int]) -> dict[int, ClassActivity]:
    scope: dict[str, Any] = {"classes": class_ids, "region": region_id}
    scope |= {"sample": _SAMPLE_SIZE, "window": ARRIVAL_WINDOW_S, "most": MAX_QUEUED_COUNTED}
    traffic: dict[int, dict[int | None, JobCounts]] = defaultdict(lambda: defaultdict(JobCounts))
    elsewhere: dict[int, int] = defaultdict(int)
    for statement, figure in ((_ARRIVALS, "rate"), (_QUEUED, "queued")):
        for class_id, identity, value in raw_sql.fetch_all(statement, scope):
            traffic[class_id][identity] = traffic[class_id][identity]._replace(**{figure: value})
    for class_id, identity, is_here, count in raw_sql.fetch_all(_RUNNING, scope):
        if is_here:
            traffic[class_id][identity] = traffic[class_id][identity]._replace(running=count)
        else:
            elsewhere[class_id] += count
    return {class_id: ClassActivity(dict(traffic[class_id]), elsewhere[class_id]) for class_id in class_ids}

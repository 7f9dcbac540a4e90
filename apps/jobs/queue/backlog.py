"""Counting a class's queued jobs from the Tally table, so that a long queue costs no more than a short one."""

from apps.core.db import raw_sql
from apps.jobs.models import Job
from apps.jobs.queue.forecast import Backlog

MAX_SCHEDULED = 1000
"""From this many jobs that are not due yet, count the due jobs instead of subtracting from the tally."""

QUEUED = "(SELECT coalesce(sum(jobs), 0) FROM jobs_tally WHERE class_id = %(class)s)"
"""In every region, due or not, trials aside. For use inside a statement."""
IS_QUEUED = "finished_at IS NULL AND state <> 'running' AND trial_host_id IS NULL"
"""In the words of the indexes that claims use, so that no other index can be taken for them."""

_TALLY = "SELECT identity_id, jobs FROM jobs_tally WHERE class_id = %(class)s AND region_id = %(region)s"
_BACKLOG = """
    coalesce(sum(CASE identity_id WHEN 0 THEN jobs ELSE least(jobs, 1) END), 0)::bigint,
    coalesce(sum(jobs) FILTER (WHERE identity_id = %(identity)s::bigint), 0)::bigint
    FROM (SELECT identity_id, sum(jobs) AS jobs FROM due GROUP BY identity_id) by_identity
"""
_IF_ALL_WERE_DUE = f"WITH due AS ({_TALLY}) SELECT {QUEUED}, {_BACKLOG}"
_SCHEDULED = f"FROM jobs_job WHERE {IS_QUEUED} AND region_id = %(region)s AND queued_at > statement_timestamp()"
_LESS_THE_SCHEDULED = f"""
    WITH tally AS ({_TALLY}), scheduled AS (
        (SELECT 0 AS identity_id {_SCHEDULED}
         AND workload_class_id = %(class)s AND NOT is_behind AND identity_id IS NULL
         ORDER BY queued_at LIMIT {MAX_SCHEDULED})
        UNION ALL
        SELECT line.identity_id FROM (SELECT DISTINCT identity_id FROM tally WHERE identity_id <> 0) line, LATERAL (
            SELECT {_SCHEDULED} AND identity_id = line.identity_id
            ORDER BY finished_at, queued_at LIMIT {MAX_SCHEDULED}) later
        LIMIT {MAX_SCHEDULED}
    ), due AS (SELECT * FROM tally UNION ALL SELECT identity_id, -1 FROM scheduled)
    SELECT (SELECT count(*) FROM scheduled), {_BACKLOG}
"""
_COUNTED = f"""
    WITH due AS (
        SELECT coalesce(identity_id, 0) AS identity_id, 1 AS jobs FROM jobs_job
        WHERE state = 'queued' AND trial_host_id IS NULL AND workload_class_id = %(class)s AND region_id = %(region)s
          AND queued_at <= statement_timestamp())
    SELECT {_BACKLOG}
"""
_FIRST_DUE = f"""
    SELECT extract(epoch FROM min(first.queued_at) - statement_timestamp())::float
    FROM (SELECT DISTINCT region_id FROM jobs_tally WHERE class_id = %(class)s) tally, LATERAL (
        SELECT queued_at FROM jobs_job
        WHERE {IS_QUEUED} AND NOT is_behind AND workload_class_id = %(class)s AND region_id = tally.region_id
        ORDER BY queued_at LIMIT 1) first
"""


def _build_params(job: Job) -> dict[str, int | None]:
    return {"class": job.workload_class_id, "region": job.region_id, "identity": job.identity_id}


def get_upper_bound(job: Job) -> tuple[int, Backlog]:
    """Return the number of queued jobs in a new job's class, and its backlog if all of them were due."""
    [(queued, *ahead)] = raw_sql.fetch_all(_IF_ALL_WERE_DUE, _build_params(job))
    return queued, Backlog(*ahead)


def count_due(job: Job) -> Backlog:
    """Return the backlog ahead of a new job, without the jobs that are scheduled for later."""
    [(scheduled, *ahead)] = raw_sql.fetch_all(_LESS_THE_SCHEDULED, _build_params(job))
    return (
        Backlog(*ahead) if scheduled < MAX_SCHEDULED else Backlog(*raw_sql.fetch_all(_COUNTED, _build_params(job))[0])
    )


def get_first_due_in_s(class_id: int) -> float:
    [(due_in_s,)] = raw_sql.fetch_all(_FIRST_DUE, {"class": class_id})
    return max(0.0, float(due_in_s or 0))

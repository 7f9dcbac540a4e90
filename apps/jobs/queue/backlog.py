"""Counting a class's queued jobs from the Tally table, so that a long queue costs no more than a short one."""

from apps.core.db import raw_sql
from apps.jobs import sql
from apps.jobs.models import Job
from apps.jobs.queue.forecast import Backlog


def _build_params(job: Job) -> dict[str, int | None]:
    return {"class": job.workload_class_id, "region": job.region_id, "identity": job.identity_id}


def get_upper_bound(job: Job) -> tuple[int, Backlog]:
    """Return the number of queued jobs in a new job's class, and its backlog if all of them were due."""
    [(queued, *ahead)] = raw_sql.fetch_all(sql.BACKLOG_IF_ALL_WERE_DUE, _build_params(job))
    return queued, Backlog(*ahead)


def count_due(job: Job) -> Backlog:
    """Return the backlog ahead of a new job, without the jobs that are scheduled for later."""
    [(scheduled, *ahead)] = raw_sql.fetch_all(sql.BACKLOG_MINUS_SCHEDULED, _build_params(job))
    if scheduled < sql.MAX_SCHEDULED:
        return Backlog(*ahead)
    return Backlog(*raw_sql.fetch_all(sql.BACKLOG_BY_COUNTING, _build_params(job))[0])


def get_first_due_in_s(class_id: int) -> float:
    """Return the seconds until the class's first queued job is due, or 0 if one already is."""
    return max(0.0, float(raw_sql.fetch_value(sql.FIRST_DUE_IN_S, {"class": class_id}) or 0))

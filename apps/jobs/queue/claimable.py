"""Finding and locking the queued jobs that could start now, given their own times and their identities."""

from datetime import datetime
from typing import Any, NamedTuple

from apps.core.db import raw_sql
from apps.jobs.models import Job
from apps.machine import sandbox

# The same as `state = 'queued'`, in the words of this module's own indexes and of no others. PostgreSQL's statistics
# mostly date from an empty queue, and then any index of queued jobs looks as good to it as the right one.
_IS_QUEUED = "finished_at IS NULL AND state <> 'running'"
_LINE_OF = f"FROM jobs_job WHERE {_IS_QUEUED} AND trial_host_id IS NULL AND identity_id ="
_FIRST = "ORDER BY finished_at, queued_at, created_at LIMIT 1"

_STARTABLE = f"""
    FROM jobs_job job
    WHERE {_IS_QUEUED} AND job.workload_class_id = {{workload_class}} AND {{scope}}
      AND job.queued_at <= statement_timestamp() AND job.due_at <= statement_timestamp()
      AND job.start_by > statement_timestamp()
      AND (job.identity_id IS NULL OR (
          NOT EXISTS (SELECT FROM jobs_lease lease WHERE lease.identity_id = job.identity_id AND lease.ended_at IS NULL)
          AND {{in_turn}}))
    ORDER BY job.queued_at, job.created_at
"""
# An identity's jobs go one at a time and in order: an earlier one that waits for its retry holds back the rest.
_IN_TURN = f"(job.queued_at, job.created_at) = (SELECT queued_at, created_at {_LINE_OF} job.identity_id {_FIRST})"
_HEADS = """
    SELECT class.id, min(head.queued_at), count(*)
    FROM policies_workloadclass class, LATERAL (SELECT job.queued_at {startable} LIMIT {most}) head
    WHERE {classes}
    GROUP BY class.id ORDER BY 2
"""
_JOB = raw_sql.ModelColumns(Job, "job")
_TAKE = "SELECT {job} {startable} LIMIT 1 FOR NO KEY UPDATE OF job SKIP LOCKED"

# A job `is_behind` only while an earlier one of its identity is queued that is not. It is a shortcut past a backlog:
# `_IN_TURN` is the rule. The lock keeps the first in line from leaving before it can see the new job. One that is
# locked already is passed over: admission holds its class, and would hold it for as long as a frozen host's claim.
_FIRST_IN_LINE = f"""
    SELECT NOT is_behind AND queued_at <= greatest(statement_timestamp(), %s::timestamptz)
    {_LINE_OF} %s {_FIRST} FOR SHARE SKIP LOCKED
"""
_MOVE_UP = f"""
    UPDATE jobs_job SET is_behind = false WHERE id = (
        SELECT following.id FROM jobs_job gone, LATERAL (
            SELECT id {_LINE_OF} gone.identity_id AND (queued_at, created_at) >= (gone.queued_at, gone.created_at)
            {_FIRST} FOR NO KEY UPDATE) following
        WHERE gone.id = %s AND NOT gone.is_behind)
    RETURNING id
"""


class _Statements(NamedTuple):
    firsts: str
    heads: str
    take: str


def _statements(scope: str, in_turn: str, classes: str) -> _Statements:
    def startable(workload_class: str) -> str:
        return _STARTABLE.format(workload_class=workload_class, scope=scope, in_turn=in_turn)

    return _Statements(
        _HEADS.format(startable=startable("class.id"), classes=classes, most=1),
        _HEADS.format(startable=startable("class.id"), classes=classes, most="%(most)s"),
        _TAKE.format(job=_JOB, startable=startable("%(class)s")),
    )


_IN_REGION = "job.trial_host_id IS NULL AND job.region_id = %(region)s AND NOT job.is_behind"
_NEEDS_NO_SANDBOX = f"""(job.attempt_count = 0 OR NOT EXISTS (
    SELECT FROM jobs_attempt attempt WHERE attempt.job_id = job.id AND attempt.error_code = '{sandbox.UNAVAILABLE}'))
"""
_OF_REGION = _statements(_IN_REGION, _IN_TURN, "class.mode <> 'paused'")
_OF_REGION_WITHOUT_SANDBOX = _statements(f"{_IN_REGION} AND {_NEEDS_NO_SANDBOX}", _IN_TURN, "class.mode <> 'paused'")
_OF_HOST = _statements("job.trial_host_id = %(host)s AND coalesce(job.reservation_id, 0) = %(held)s", "true", "true")


class JobQueue:
    def __init__(self, statements: _Statements, scope: dict[str, Any]) -> None:
        self._statements, self._scope = statements, scope

    def get_waiting_since(self) -> dict[int, datetime]:
        """Return the time at which each class's first claimable job was queued, the oldest first."""
        return {class_id: since for class_id, since, _ in raw_sql.fetch_all(self._statements.firsts, self._scope)}

    def count_waiting(self, most: int) -> dict[int, tuple[datetime, int]]:
        """Return that time and the number of claimable jobs, up to a maximum, for each class.

        PostgreSQL plans this statement on every call, because its LIMIT is a parameter.
        """
        rows = raw_sql.fetch_all(self._statements.heads, self._scope | {"most": most})
        return {class_id: (since, count) for class_id, since, count in rows}

    def lock_next(self, class_id: int) -> Job | None:
        """Lock and return the class's first claimable job that no other host has locked."""
        rows = raw_sql.fetch_all(self._statements.take, self._scope | {"class": class_id})
        return _JOB.read(iter(rows[0])) if rows else None


def for_region(region_id: int, *, lacks_sandbox: bool = False) -> JobQueue:
    """Return a region's queue. With `lacks_sandbox`, it omits the jobs whose earlier attempt needed the sandbox."""
    return JobQueue(_OF_REGION_WITHOUT_SANDBOX if lacks_sandbox else _OF_REGION, {"region": region_id})


def for_trials(host_id: int, reservation_id: int | None) -> JobQueue:
    return JobQueue(_OF_HOST, {"host": host_id, "held": reservation_id or 0})


def is_behind(identity_id: int | None, not_before: datetime | None) -> bool:
    """Return true if a new job will wait behind another of its identity. Call it in the transaction that queues it."""
    return identity_id is not None and raw_sql.fetch_all(_FIRST_IN_LINE, [not_before, identity_id]) == [(True,)]


def advance_identity_queue(job: Job) -> None:
    """Clear `is_behind` on the identity's next job. Call it in the transaction that takes `job` out of the queue."""
    if job.identity_id and not job.trial_host_id:
        raw_sql.fetch_all(_MOVE_UP, [job.pk])

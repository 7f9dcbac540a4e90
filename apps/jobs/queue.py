"""Which queued jobs could start now, as far as their own times and identities go."""

from datetime import datetime
from typing import Any, NamedTuple

from django.db import connection

from apps.jobs.models import Job

_STARTABLE = """
    FROM jobs_job job
    WHERE job.state = 'queued' AND job.workload_class_id = {workload_class} AND {scope}
      AND job.queued_at <= statement_timestamp() AND job.due_at <= statement_timestamp()
      AND job.start_by > statement_timestamp()
      AND (job.identity_id IS NULL OR (
          NOT EXISTS (SELECT FROM jobs_lease lease WHERE lease.identity_id = job.identity_id AND lease.ended_at IS NULL)
          AND {in_turn}))
    ORDER BY job.queued_at, job.created_at
"""
# An identity's jobs go one at a time and in order: an earlier one that waits for its retry holds back the rest.
_IN_TURN = """
    NOT EXISTS (
        SELECT FROM jobs_job earlier
        WHERE earlier.identity_id = job.identity_id AND earlier.state = 'queued' AND earlier.trial_host_id IS NULL
          AND (earlier.queued_at, earlier.created_at) < (job.queued_at, job.created_at))
"""
_HEADS = """
    SELECT class.id, min(head.queued_at), count(*)
    FROM policies_workloadclass class, LATERAL (SELECT job.queued_at {startable} LIMIT %(most)s) head
    WHERE {classes}
    GROUP BY class.id ORDER BY 2
"""
_TAKE = "SELECT job.* {startable} LIMIT 1 FOR NO KEY UPDATE OF job SKIP LOCKED"


class _Statements(NamedTuple):
    heads: str
    take: str


def _statements(scope: str, in_turn: str, classes: str) -> _Statements:
    def startable(workload_class: str) -> str:
        return _STARTABLE.format(workload_class=workload_class, scope=scope, in_turn=in_turn)

    return _Statements(
        _HEADS.format(startable=startable("class.id"), classes=classes), _TAKE.format(startable=startable("%(class)s"))
    )


_OF_REGION = _statements("job.trial_host_id IS NULL AND job.region_id = %(region)s", _IN_TURN, "class.mode <> 'paused'")
_OF_HOST = _statements("job.trial_host_id = %(host)s AND coalesce(job.reservation_id, 0) = %(held)s", "true", "true")


class Queue:
    def __init__(self, statements: _Statements, scope: dict[str, Any]) -> None:
        self._statements, self._scope = statements, scope

    def heads(self, most: int = 1) -> dict[int, tuple[datetime, int]]:
        """By class, the longest wait first: since when its first job has waited, and its jobs, up to `most`."""
        with connection.cursor() as cursor:
            cursor.execute(self._statements.heads, self._scope | {"most": most})
            return {class_id: (since, count) for class_id, since, count in cursor}

    def take(self, class_id: int) -> Job | None:
        """Locks the class's first job that no other host is taking."""
        return next(iter(Job.objects.raw(self._statements.take, self._scope | {"class": class_id})), None)


def of_region(region_id: int) -> Queue:
    return Queue(_OF_REGION, {"region": region_id})


def of_trials(host_id: int, reservation_id: int | None) -> Queue:
    return Queue(_OF_HOST, {"host": host_id, "held": reservation_id or 0})

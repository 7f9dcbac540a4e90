"""Finding and locking the queued jobs that could start now, given their own times and their identities."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from apps.core.db import raw_sql
from apps.jobs import sql
from apps.jobs.models import Job

_LONG_AGO = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class JobQueue:
    """The queue of a region, or the trial jobs of a host."""

    statements: sql.QueueStatements
    params: dict[str, int]
    is_trial: bool = False

    def get_waiting_since(self) -> dict[int, datetime]:
        """Return the time at which each class's first claimable job was queued, the oldest first."""
        return {class_id: since for class_id, since, _ in raw_sql.fetch_all(self.statements.waiting_since, self.params)}

    def count_waiting(self, limit: int) -> dict[int, tuple[datetime, int]]:
        """Return, for each class, when its first claimable job was queued and how many it has, up to `limit`.

        PostgreSQL plans this statement on every call, because its LIMIT is a parameter.
        """
        rows = raw_sql.fetch_all(self.statements.count_waiting, self.params | {"limit": limit})
        return {class_id: (since, count) for class_id, since, count in rows}

    def lock_next(self, class_id: int) -> Job | None:
        """Lock and return the class's first claimable job that no other host has locked."""
        rows = raw_sql.fetch_all(self.statements.lock_next, self.params | {"class": class_id})
        return sql.JOB.read(iter(rows[0])) if rows else None


def for_region(region_id: int, *, lacks_sandbox: bool = False) -> JobQueue:
    """Return a region's queue. With `lacks_sandbox`, it omits the jobs whose earlier attempt needed the sandbox."""
    return JobQueue(sql.REGION_QUEUE_WITHOUT_SANDBOX if lacks_sandbox else sql.REGION_QUEUE, {"region": region_id})


def for_trials(host_id: int, reservation_id: int | None) -> JobQueue:
    return JobQueue(sql.TRIAL_QUEUE, {"host": host_id, "reservation": reservation_id or 0}, is_trial=True)


def are_behind(new_jobs: Sequence[tuple[int | None, datetime | None]]) -> list[bool]:
    """Return whether each new job, given as its identity and `not_before`, will wait behind another of its identity.

    Call it in the transaction that queues them, in this order.
    """
    behind = []
    first_due: dict[int, datetime] = {}
    for identity_id, not_before in new_jobs:
        due = not_before or _LONG_AGO
        if identity_id is None:
            behind.append(False)
        elif identity_id in first_due and first_due[identity_id] <= due:
            behind.append(True)
        else:
            first_due[identity_id] = due
            behind.append(raw_sql.fetch_all(sql.NEW_JOB_IS_BEHIND, [not_before, identity_id]) == [(True,)])
    return behind


def advance_identity_queue(job: Job) -> None:
    """Clear `is_behind` on the identity's next job. Call it in the transaction that takes `job` out of the queue."""
    if job.identity_id and not job.trial_host_id:
        raw_sql.execute(sql.ADVANCE_IDENTITY_QUEUE, [job.pk])

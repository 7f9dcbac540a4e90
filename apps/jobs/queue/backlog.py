"""Counting a class's queued jobs from the Tally table, so that a long queue costs no more than a short one."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from apps.core.db import raw_sql
from apps.core.db.read_cache import ReadCache
from apps.jobs import sql
from apps.jobs.models import Job
from apps.jobs.queue.forecast import Backlog


class _TallyKey(NamedTuple):
    class_id: int
    region_id: int
    identity_id: int | None

    @classmethod
    def of(cls, job: Job) -> "_TallyKey":
        return cls(job.workload_class_id, job.region_id, job.identity_id)

    def to_params(self) -> dict[str, int | None]:
        return {"class": self.class_id, "region": self.region_id, "identity": self.identity_id}


class QueueCounts:
    """The jobs ahead of a new job: the stored ones, and those that were admitted with it and are not yet inserted."""

    def __init__(self, read: ReadCache) -> None:
        self._read = read
        self._admitted: Counter[_TallyKey] = Counter()
        self._admitted_and_due: Counter[_TallyKey] = Counter()
        self._first_admitted_due_in_s: dict[int, float] = {}

    def add(self, job: Job, due_in_s: float) -> None:
        """Count a job that has been admitted."""
        key, first_due = _TallyKey.of(job), self._first_admitted_due_in_s
        self._admitted[key] += 1
        if not due_in_s:
            self._admitted_and_due[key] += 1
        first_due[key.class_id] = min(due_in_s, first_due.get(key.class_id, due_in_s))

    def get_upper_bound(self, job: Job) -> tuple[int, Backlog]:
        """Return the number of queued jobs in a new job's class, and its backlog if all of them were due."""
        key = _TallyKey.of(job)
        queued, _ = self._read(_load_upper_bound, key)
        queued += sum(count for other, count in self._admitted.items() if other.class_id == key.class_id)
        return queued, _add_admitted(key, self._admitted, lambda other: self._read(_load_upper_bound, other)[1])

    def count_due(self, job: Job) -> Backlog:
        """Return the backlog ahead of a new job, without the jobs that are scheduled for later."""
        return _add_admitted(_TallyKey.of(job), self._admitted_and_due, lambda other: self._read(_load_due, other))

    def get_first_due_in_s(self, class_id: int) -> float:
        """Return the seconds until the class's first queued job is due, or 0 if one already is."""
        candidates = self._read(_load_first_due_in_s, class_id), self._first_admitted_due_in_s.get(class_id)
        return max(0.0, min((due_in_s for due_in_s in candidates if due_in_s is not None), default=0))


def _add_admitted(key: _TallyKey, admitted: Counter[_TallyKey], get_stored: Callable[[_TallyKey], Backlog]) -> Backlog:
    stored = get_stored(key)
    due = stored.due
    for other, count in admitted.items():
        if (other.class_id, other.region_id) == (key.class_id, key.region_id):
            # All the jobs of an identity count as one, which the stored backlog may have counted already.
            due += count if other.identity_id is None else not get_stored(other).of_identity
    return Backlog(due, stored.of_identity + (admitted[key] if key.identity_id else 0))


def _load_upper_bound(key: _TallyKey) -> tuple[int, Backlog]:
    [(queued, *ahead)] = raw_sql.fetch_all(sql.BACKLOG_IF_ALL_WERE_DUE, key.to_params())
    return int(queued), Backlog(*ahead)


def _load_due(key: _TallyKey) -> Backlog:
    [(scheduled, *ahead)] = raw_sql.fetch_all(sql.BACKLOG_MINUS_SCHEDULED, key.to_params())
    if scheduled < sql.MAX_SCHEDULED:
        return Backlog(*ahead)
    return Backlog(*raw_sql.fetch_all(sql.BACKLOG_BY_COUNTING, key.to_params())[0])


def _load_first_due_in_s(class_id: int) -> float | None:
    due_in_s: float | None = raw_sql.fetch_value(sql.FIRST_DUE_IN_S, {"class": class_id})
    return due_in_s

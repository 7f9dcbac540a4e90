"""Enforcing deadlines: fencing expired leases, ending overdue jobs and reservations, and marking silent hosts lost.

Every agent and every web process does this, so it continues while any of them is running.
"""

import time
from collections.abc import Callable, Set

from django.db.models.functions import Now

from apps.core.db.compiled import ExistsQuery, affirmed
from apps.fleet import hosts
from apps.fleet.models import HEARTBEAT_TIMEOUT, HOST_LIFECYCLE, Host, HostState
from apps.jobs.lifecycle import attempt_finish, leases
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Job, JobState
from apps.jobs.trials import reservations

_MAX_GAP_S = HEARTBEAT_TIMEOUT.total_seconds() / 3
_GRACE_S = HEARTBEAT_TIMEOUT.total_seconds() / 2
_QUEUED = Job.objects.filter(state=JobState.QUEUED)
_DEADLINE_HANDLERS: dict[ExistsQuery, Callable[[], object]] = {
    ExistsQuery(leases.expired()): attempt_finish.fence_expired_leases,
    ExistsQuery(_QUEUED.filter(start_by__lte=Now())): job_transitions.expire_overdue,
    ExistsQuery(reservations.live().filter(lapses_at__lte=Now())): reservations.end_expired,
}
_MAY_BE_LOST = Host.objects.filter(state__in=HOST_LIFECYCLE.sources[HostState.LOST])
_IS_ANY_SILENT = ExistsQuery(_MAY_BE_LOST.filter(heartbeat_at__lte=Now() - HEARTBEAT_TIMEOUT))
IS_ANY_QUEUED = ExistsQuery(_QUEUED)
_IS_DEADLINE_NEAR = ExistsQuery(
    leases.holding_slots(), reservations.live(), _MAY_BE_LOST.filter(heartbeat_at__lte=Now() - HEARTBEAT_TIMEOUT / 2)
)
_CHECKS = [*_DEADLINE_HANDLERS, _IS_ANY_SILENT, IS_ANY_QUEUED, _IS_DEADLINE_NEAR]


class DatabaseContact:
    """Tracks how long the database has been reachable, since no host can send a heartbeat during an outage."""

    def __init__(self) -> None:
        self.is_lost = False
        self._last_success_at = self._reachable_since = time.monotonic()

    def record_success(self) -> None:
        # A database that hangs raises no error, so a long gap also counts as an outage.
        if self.is_lost or time.monotonic() - self._last_success_at > _MAX_GAP_S:
            self._reachable_since = time.monotonic()
        self._last_success_at, self.is_lost = time.monotonic(), False

    @property
    def is_stable(self) -> bool:
        """Return true once the database has been reachable long enough for a missed heartbeat to count."""
        now = time.monotonic()
        return now - self._last_success_at < _MAX_GAP_S and now - self._reachable_since > _GRACE_S


def end_overdue() -> None:
    """Handle every expired lease, overdue job and expired reservation once."""
    _run_handlers(affirmed(_CHECKS))


def reap(contact: DatabaseContact) -> bool:
    """Handle every deadline that has passed. Return true if none can come in the next seconds unless a job arrives."""
    _run_handlers(matched := affirmed(_CHECKS))
    contact.record_success()
    if _IS_ANY_SILENT in matched and contact.is_stable:
        hosts.mark_silent_as_lost()
    return not matched


def _run_handlers(matched: Set[ExistsQuery]) -> None:
    for check, handle in _DEADLINE_HANDLERS.items():
        if check in matched:
            handle()

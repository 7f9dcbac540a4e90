"""Enforcing deadlines: fencing expired leases, ending overdue jobs and reservations, and marking silent hosts lost.

Every agent and every web process does this, so it continues while any of them is running.
"""

import time
from datetime import timedelta

from django.db.models import Q
from django.db.models.functions import Now

from apps.core.db.plan_cache import has_rows
from apps.fleet import hosts
from apps.fleet.models import HEARTBEAT_TIMEOUT
from apps.jobs.lifecycle import attempt_finish, leases, transitions
from apps.jobs.models import Job
from apps.jobs.trials import reservations

_MAX_GAP_S = HEARTBEAT_TIMEOUT.total_seconds() / 3
_GRACE_S = HEARTBEAT_TIMEOUT.total_seconds() / 2
_DEADLINE_HANDLERS = (
    (leases.expired(), attempt_finish.fence_expired_leases),
    (Job.objects.overdue(), transitions.expire_overdue),
    (reservations.expired(), reservations.end_expired),
)
_LATE_HOSTS = hosts.silent_for(HEARTBEAT_TIMEOUT / 2)
_MARGIN = timedelta(seconds=10)
_CURRENT_JOBS = Job.objects.queued().filter(
    Q(queued_at__lte=Now() + _MARGIN) | Q(start_by__lte=Now() + _MARGIN) | Q(created_at__gt=Now() - _MARGIN)
)
"""Queued jobs, except those scheduled for later. New ones count, or an idle agent would tick for each of a batch."""
_WITH_DEADLINES = (leases.holding_slots(), _CURRENT_JOBS, reservations.live(), _LATE_HOSTS)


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
    for overdue, handle in _DEADLINE_HANDLERS:
        if has_rows(overdue):
            handle()


def reap(contact: DatabaseContact) -> bool:
    """Handle every deadline that has passed. Return true if no current job, reservation or late host is left."""
    is_idle = not any(map(has_rows, _WITH_DEADLINES))
    if not is_idle:
        end_overdue()
    contact.record_success()
    if not is_idle and contact.is_stable and has_rows(_LATE_HOSTS):
        hosts.mark_silent_as_lost()
    return is_idle

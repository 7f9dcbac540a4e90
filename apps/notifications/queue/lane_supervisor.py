"""Run the lanes' django-q2 cluster on one machine of the fleet, and only while there are deliveries.

A term is one supervisor's lease on running the lanes. Its number fences the workers of earlier terms.
"""

import logging
import time
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import F, Max, Min
from django.db.models.functions import Now
from django_q.models import OrmQ

from apps.core.db import raw_sql
from apps.core.events import event_log
from apps.notifications import sql
from apps.notifications.models import Lane, Term
from apps.notifications.queue import backlog, dispatch, lanes
from apps.runner.djangoq import broker
from apps.runner.djangoq.cluster import Cluster

logger = logging.getLogger(__name__)

TERM_LEASE = timedelta(seconds=8)
HEARTBEAT_TIMEOUT = lanes.LEASE + timedelta(seconds=1)
START_TIMEOUT = timedelta(seconds=30)
IDLE_TIMEOUT = timedelta(minutes=5)
_QUEUE_PREFIX = "lanes:"
_TASK_MODULE = "apps.notifications.tasks"


class LaneSupervisor:
    """Starts and stops the lanes' cluster. Every agent and every web process has one.

    Each send has a lease, so a second cluster wastes memory but sends nothing twice.
    """

    def __init__(self, *, start_delay_s: float = 0) -> None:
        """`start_delay_s` is how long to wait for another supervisor to start a cluster for due deliveries."""
        self._start_delay_s = start_delay_s
        self._needed_since: float | None = None
        self._term = 0
        self._cluster: Cluster | None = None
        self._stopping: dict[Cluster, float] = {}
        """Clusters to kill, each with the time by which its last sends have ended."""

    def supervise(self) -> bool:
        """Start, check or stop the cluster, and dispatch one batch of events. Return true if more are waiting."""
        for cluster in [stopping for stopping, over_at in self._stopping.items() if over_at < time.monotonic()]:
            del self._stopping[cluster]
            cluster.kill()
        [(has_unread, has_due, is_held)] = raw_sql.fetch_all(sql.QUEUE_STATE)
        if self._cluster:
            self._check_cluster(has_due)
        elif has_due and not is_held:
            self._needed_since = self._needed_since or time.monotonic()
            if time.monotonic() - self._needed_since >= self._start_delay_s:
                self._start_cluster()
        else:
            self._needed_since = None
        return has_unread and dispatch.dispatch_events()

    def _check_cluster(self, has_due: bool) -> None:
        ours = Term.objects.filter(number=self._term)
        if not ours.update(lapses_at=Now() + TERM_LEASE):
            self._stop_cluster()
            return
        seen = Lane.objects.filter(term=self._term).aggregate(
            silent=Now() - Min("heard_at"), idle=Now() - Max("leased_until")
        )
        if seen["silent"] is None:  # the term was taken over since it was renewed
            return
        if seen["silent"] > HEARTBEAT_TIMEOUT:
            # Replacing the cluster covers a dead worker, a frozen worker, and a cluster that takes no tasks.
            logger.warning("A notification lane missed its heartbeat. Replacing the lanes' cluster.")
            self._stop_cluster()
            self._start_cluster()
        elif has_due:
            event_log.notify(lanes.CHANNEL)  # no NOTIFY is sent when a back-off ends
        elif seen["idle"] > IDLE_TIMEOUT:
            self._stop_cluster()

    def _start_cluster(self) -> None:
        self._needed_since = None
        if term := acquire_term(count := settings.NOTIFICATION_LANES):
            self._cluster = Cluster(f"{_QUEUE_PREFIX}{term}", count, preload=[_TASK_MODULE], dies_with_parent=True)
            self._term = term

    def _stop_cluster(self) -> None:
        assert self._cluster
        Term.objects.filter(number=self._term).update(lapses_at=Now())
        with transaction.atomic():
            backlog.lock()
            Lane.objects.filter(term=self._term).update(term=0)
        self._stopping[self._cluster] = time.monotonic() + lanes.LEASE.total_seconds()
        self._cluster = None


@transaction.atomic
def acquire_term(count: int) -> int | None:
    """Start a new term, queue a task for each lane, and return its number. Return None if a term is still held."""
    backlog.lock()
    Term.objects.get_or_create(defaults={"lanes": count})
    expired = Term.objects.filter(lapses_at__lte=Now())
    if not expired.update(number=F("number") + 1, lanes=count, lapses_at=Now() + TERM_LEASE):
        return None
    term = Term.objects.get().number
    Lane.objects.bulk_create((Lane(number=number) for number in range(count)), ignore_conflicts=True)
    Lane.objects.filter(number__lt=count).update(term=term, heard_at=Now() + START_TIMEOUT)
    Lane.objects.filter(number__gte=count).update(term=0)
    backlog.get_waiting().filter(lane__gte=count).update(lane=F("pk") % count)
    OrmQ.objects.filter(key__startswith=_QUEUE_PREFIX).delete()
    for number in range(count):
        broker.enqueue_task(f"{_QUEUE_PREFIX}{term}", f"{_TASK_MODULE}.run_lane", number, term)
    return term

"""Waiting for a job to end through LISTEN, without holding a connection from the pool."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from contextlib import closing, suppress
from uuid import UUID

from django import db

from apps.core.db.outages import UNAVAILABLE, OutageLog
from apps.core.events import event_log
from apps.core.events.event_log import PgNotification
from apps.core.events.pg_listener import CONNECTED, PgListener
from apps.jobs import reaper
from apps.jobs.lifecycle import transitions
from apps.jobs.models import OPEN_STATES, Job, JobState

POLL_INTERVAL_S = 5
_FINAL_EVENTS = {f"job.{state}" for state in JobState if state not in OPEN_STATES}
_MAX_RECENTLY_ENDED = 10_000


def wait_for_end(job: Job, timeout_s: float) -> bool:
    """Block until the job ends or the time is up, refresh it, and return true if it has ended. For commands."""
    deadline = time.monotonic() + timeout_s
    outage = OutageLog("Waiting for the job")
    with closing(PgListener(event_log.EVENTS_CHANNEL)) as listener:
        while not job.has_ended and (remaining_s := deadline - time.monotonic()) > 0:
            with outage.retrying():
                received = listener.wait(min(remaining_s, POLL_INTERVAL_S))
                if not any(message == CONNECTED or message.subject == str(job.pk) for message in received):
                    reaper.end_overdue()  # no agent or web may be running to do it
                job.refresh_from_db()
    return job.has_ended


class JobWaiters:
    """The web requests that are waiting for jobs to end. One listener serves them all."""

    def __init__(self) -> None:
        self._closing = False
        self._abandoned: list[UUID] = []
        self._reconnected = asyncio.Event()
        self._waiting: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        # Recently ended jobs. A job can end after a request has read it and before the request starts to wait.
        self._ended: OrderedDict[str, None] = OrderedDict()

    def on_notification(self, notification: PgNotification) -> None:
        if notification == CONNECTED:
            self._reconnected.set()
        elif notification.kind in _FINAL_EVENTS:
            self._ended[notification.subject] = None
            if len(self._ended) > _MAX_RECENTLY_ENDED:
                self._ended.popitem(last=False)
            self._wake(notification.subject)

    def close(self) -> None:
        """Wake every request as if its time were up, because web is stopping."""
        self._closing = True
        for subject in self._waiting:
            self._wake(subject)

    async def poll(self) -> None:
        """Find the jobs whose notification was missed, with one query every few seconds for all waiting requests."""
        self._reconnected = asyncio.Event()  # an event belongs to one event loop
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._reconnected.wait(), POLL_INTERVAL_S)
            self._reconnected.clear()
            if self._waiting:
                for subject in await asyncio.to_thread(_find_ended, list(self._waiting)):
                    self._wake(subject)

    def cancel_later(self, job_id: UUID) -> None:
        """Remember a job whose request has ended, and which could not be cancelled at that time."""
        self._abandoned.append(job_id)

    def cancel_abandoned(self) -> None:
        """Ask for all the remembered jobs to be cancelled, in one statement."""
        if job_ids := self._abandoned[:]:
            with closing(db.connection):
                transitions.mark_for_cancellation(job_ids)
            del self._abandoned[: len(job_ids)]

    def _wake(self, subject: str) -> None:
        for event in self._waiting.get(subject, ()):
            event.set()

    async def wait(self, job_id: UUID, timeout_s: float) -> None:
        """Return when the job has ended, the time is up, or web is stopping."""
        subject, event = str(job_id), asyncio.Event()
        if subject in self._ended or self._closing:
            return
        self._waiting[subject].add(event)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await event.wait()
        finally:
            self._waiting[subject].remove(event)
            if not self._waiting[subject]:
                del self._waiting[subject]


def _find_ended(job_ids: list[str]) -> set[str]:
    """Return the ids of the jobs that have ended or been deleted, or none if the database cannot tell."""
    try:
        with closing(db.connection):
            unfinished = Job.objects.filter(pk__in=job_ids, finished_at=None).values_list("pk", flat=True)
            return set(job_ids) - set(map(str, unfinished))
    except UNAVAILABLE:
        return set()


job_waiters = JobWaiters()

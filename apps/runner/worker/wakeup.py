"""Decide when a worker tries to claim. Every worker is notified of every job, so hosts stagger their claims."""

import asyncio
import zlib
from contextlib import suppress
from typing import NamedTuple

from apps.core.events.event_log import PgNotification
from apps.core.states import Mode
from apps.fleet import hosts
from apps.fleet.models import Group
from apps.runner.worker.db_thread import DatabaseThread, DatabaseUnavailable

STAGGER_STEP_S = 0.02
"""The time that the previous host gets to claim the job."""
MAX_DELAY_S = 0.5
OTHER_POOL_DELAY_S = 1
"""For a job of another pool, whose workers look at once. This worker looks later, in case that pool has none."""
RANK_REFRESH_S = 10


class HostRank(NamedTuple):
    """A host's position among the hosts that claim the same jobs."""

    number: int = 0
    total: int = 1

    def delay_s(self, subject: str) -> float:
        """Return this host's delay for a job. One host has none, and the others follow one by one."""
        return min(MAX_DELAY_S, STAGGER_STEP_S * ((self.number - zlib.crc32(subject.encode())) % self.total))


def get_host_rank(group: Group) -> HostRank:
    if group.reservation_id:  # no other host can claim its jobs
        return HostRank()
    host = group.host
    others = hosts.live().filter(region=host.region_id, dedicated_to=host.dedicated_to_id, mode=Mode.SERVING)
    host_ids = sorted({host.pk, *others.values_list("pk", flat=True)})
    return HostRank(host_ids.index(host.pk), len(host_ids))


class ClaimWakeup(asyncio.Event):
    """An event that is set when the worker should try to claim. One claim covers all earlier notifications."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group, self.rank = group, HostRank()
        self._addresses = {"group.wanted": str(group.pk), "slot.freed": str(group.host_id)}
        """Kinds of notification that are addressed to one group or host, each with this worker's address."""
        self.is_polling = False
        self._timer: asyncio.TimerHandle | None = None

    def handle_notification(self, notification: PgNotification) -> None:
        self.is_polling = notification.kind == "poll"
        if notification.kind in self._addresses:
            if notification.subject == self._addresses[notification.kind]:
                self.set()
            return
        loop = asyncio.get_running_loop()
        if not (delay_s := self._get_delay_s(notification)):
            self.set()
        elif self._timer is None or loop.time() + delay_s < self._timer.when():
            self._cancel_timer()
            self._timer = loop.call_later(delay_s, self.set)

    def _get_delay_s(self, notification: PgNotification) -> float:
        # The listener's own notifications, CONNECTED and POLL, have no subject.
        if notification.subject in ("", self._group.host.name):
            return 0
        _, has_pool, pool = notification.subject.partition(" ")  # admission sends a job's id and its pool
        if notification.kind == "job.queued" and has_pool and pool != self._group.pool:
            return OTHER_POOL_DELAY_S
        return self.rank.delay_s(notification.subject)

    def clear(self) -> None:
        self._cancel_timer()
        super().clear()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    async def refresh_rank(self, database: DatabaseThread) -> None:
        while True:
            with suppress(DatabaseUnavailable):
                self.rank = await database(get_host_rank, self._group)
            await asyncio.sleep(RANK_REFRESH_S)

"""When a worker looks for a job. Every worker hears of every new one, and they must not all run for it at once."""

import asyncio
import zlib
from contextlib import suppress
from typing import NamedTuple

from apps.core.db import raw_sql
from apps.core.events.event_log import PgNotification
from apps.fleet.models import HEARTBEAT_TIMEOUT, Group
from apps.runner.worker.db_thread import DatabaseThread, DatabaseUnavailable

STAGGER_STEP_S = 0.02
"""Time for the host before to have taken the job."""
MAX_DELAY_S = 0.5
RANK_REFRESH_S = 10
_PLACE = """
    SELECT count(*) FILTER (WHERE rival.id < own.id), count(*)
    FROM fleet_host own JOIN fleet_host rival
      ON rival.region_id = own.region_id AND rival.dedicated_to_id IS NOT DISTINCT FROM own.dedicated_to_id
    WHERE own.id = %s AND (rival.id = own.id OR (
        rival.state IN ('ready', 'standby') AND rival.mode = 'serving'
        AND rival.heartbeat_at > statement_timestamp() - make_interval(secs => %s)))
"""


class HostRank(NamedTuple):
    """A host's number among those that take the same jobs."""

    number: int = 0
    of: int = 1

    def delay_s(self, subject: str) -> float:
        """For each job one host looks at once, and the others follow one by one."""
        return min(MAX_DELAY_S, STAGGER_STEP_S * ((self.number - zlib.crc32(subject.encode())) % self.of))


def get_host_rank(group: Group) -> HostRank:
    if group.reservation_id:  # no other host can have its jobs
        return HostRank()
    return HostRank(*raw_sql.fetch_all(_PLACE, [group.host_id, HEARTBEAT_TIMEOUT.total_seconds()])[0])


class ClaimWakeup(asyncio.Event):
    """Set when it is time to look. A look covers every job that was heard of before it."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group, self.place = group, HostRank()
        self._own = {"group.wanted": str(group.pk), "slot.freed": str(group.host_id)}
        """Hints that are for one group or one host."""
        self.is_polling = False
        self._timer: asyncio.TimerHandle | None = None

    def handle_notification(self, hint: PgNotification) -> None:
        self.is_polling = hint.kind == "poll"
        if hint.kind in self._own:
            if hint.subject == self._own[hint.kind]:
                self.set()
            return
        loop = asyncio.get_running_loop()
        # One without a subject is the listener's own.
        if hint.subject in ("", self._group.host.name) or not (delay_s := self.place.delay_s(hint.subject)):
            self.set()
        elif self._timer is None or loop.time() + delay_s < self._timer.when():
            self._cancel_timer()
            self._timer = loop.call_later(delay_s, self.set)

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
                self.place = await database(get_host_rank, self._group)
            await asyncio.sleep(RANK_REFRESH_S)

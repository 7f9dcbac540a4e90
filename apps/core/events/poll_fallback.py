"""When hosts had better poll than listen.

For each commit that notifies, PostgreSQL wakes the server process of every listener, whatever its channel. In a large
and busy fleet that costs it more than the jobs do, while among so many hosts one is always about to poll.
"""

import time
from collections.abc import Sequence

MIN_CONNECTIONS = 100
MIN_EVENTS_PER_S = 20
POLL_INTERVAL_S = 0.5
TRAFFIC_QUERY = """
    SELECT last_value, (SELECT pg_stat_get_db_numbackends(oid) FROM pg_database WHERE datname = current_database())
    FROM core_event_id_seq
"""


class TrafficMonitor:
    def __init__(self) -> None:
        self.is_crowded = False
        self._last: tuple[float, int] | None = None

    def update(self, reading: Sequence[tuple[int, int]]) -> bool:
        [(events, connections)] = reading
        was_crowded, now = self.is_crowded, time.monotonic()
        if self._last:
            then, before = self._last
            self.is_crowded = connections >= MIN_CONNECTIONS and events - before >= MIN_EVENTS_PER_S * (now - then)
        self._last = now, events
        return self.is_crowded != was_crowded

"""Decide when hosts switch from LISTEN to polling, which they do while NOTIFY traffic is high.

For each commit that notifies, PostgreSQL wakes the backend of every listener, whatever its channel. In a large, busy
fleet that costs more than the jobs do. With so many hosts, one of them is always about to poll anyway.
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
        self.should_poll = False
        self._last: tuple[float, int] | None = None

    def update(self, rows: Sequence[tuple[int, int]]) -> bool:
        """Update `should_poll` from the result of `TRAFFIC_QUERY`, and return true if it changed."""
        [(events, connections)] = rows
        was_polling, now = self.should_poll, time.monotonic()
        if self._last:
            last_at, last_events = self._last
            self.should_poll = connections >= MIN_CONNECTIONS and events - last_events >= MIN_EVENTS_PER_S * (
                now - last_at
            )
        self._last = now, events
        return self.should_poll != was_polling

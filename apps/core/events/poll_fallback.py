"""Decide when hosts switch from LISTEN to polling, which they do while NOTIFY traffic is high.

For each commit that notifies, PostgreSQL wakes the backend of every listener, whatever its channel. In a large, busy
fleet that costs more than the jobs do. With so many hosts, one of them is always about to poll anyway.
"""

import time
from collections.abc import Sequence

MIN_CONNECTIONS = 100
MIN_EVENTS_PER_S = 20
POLL_INTERVAL_S = 0.5


class TrafficMonitor:
    """Tracks the rate of events and the number of connections, for one listener."""

    def __init__(self) -> None:
        self.should_poll = False
        self._last: tuple[float, int] | None = None

    def update(self, rows: Sequence[tuple[int, int]]) -> bool:
        """Update `should_poll` from the result of `EVENT_AND_CONNECTION_COUNTS`, and return true if it changed."""
        [(events, connections)] = rows
        was_polling, now = self.should_poll, time.monotonic()
        if self._last:
            last_at, last_events = self._last
            is_busy = events - last_events >= MIN_EVENTS_PER_S * (now - last_at)
            self.should_poll = is_busy and connections >= MIN_CONNECTIONS
        self._last = now, events
        return self.should_poll != was_polling

"""Return memory to the operating system after large requests."""

import ctypes

import psutil
from django.db import connection

from apps.core.system import heap
from apps.core.units import MB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SIGNIFICANT_BYTES = 32 * MB
_SIGNIFICANT_REQUESTS = 500


class MemoryReleaser:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._last_rss: int | None = None
        self._peak_requests = 0

    def start(self) -> None:
        """Make glibc unmap large blocks as they are freed. By default each thread's arena keeps up to 64 MB of them."""
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_MMAP_THRESHOLD, MB)
            mallopt(_M_TRIM_THRESHOLD, 2 * MB)
        self._last_rss = self._process.memory_info().rss

    def release_if_changed(self) -> None:
        """Release what is no longer in use, if resident memory has changed much since the last time.

        A fall counts too, because the last time may have been in the middle of a large request.
        """
        if self._last_rss and abs(self._process.memory_info().rss - self._last_rss) > _SIGNIFICANT_BYTES:
            # libpq's buffers stay as large as a connection's largest statement and row, until it is closed.
            connection.pool.drain()  # type: ignore[attr-defined]
            self._release()

    def release_if_quieter(self, requests: int) -> None:
        """Release what is no longer in use, if many requests have ended. Resident memory does not fall by itself."""
        self._peak_requests = max(self._peak_requests, requests)
        if requests < self._peak_requests / 2 and self._peak_requests > _SIGNIFICANT_REQUESTS:
            self._peak_requests = requests
            self._release()

    def _release(self) -> None:
        heap.release_free_memory()
        self._last_rss = self._process.memory_info().rss


releaser = MemoryReleaser()

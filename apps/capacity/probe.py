"""Reading the host that a trial runs on, from inside it."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from apps.browser.counters import read_counters
from apps.browser.resources import read_resources
from apps.capacity.evidence import Usage
from apps.fleet.models import Group
from apps.runner import sampling
from apps.runner.sampling import Weight


class Probe:
    """For one step. It is made with the host at rest."""

    def __init__(self, groups: Sequence[Group], thread: ThreadPoolExecutor) -> None:
        self._thread = thread
        self._at_rest = sampling.weigh(groups)
        self._available_at_rest = self.least_available = read_resources().memory_available_bytes
        self._weights: list[Future[Weight]] = []
        self._began = read_counters()

    def look(self) -> None:
        self.least_available = min(self.least_available, read_resources().memory_available_bytes)

    def weigh(self, groups: Sequence[Group]) -> None:
        """On a thread, since it walks every process's pages, and the margin must stay watched meanwhile."""
        if not self._weights or self._weights[-1].done():
            self._weights.append(self._thread.submit(sampling.weigh, groups))

    def begin(self) -> None:
        """Rates are counted from here."""
        self._began = read_counters()

    def usage(self) -> Usage:
        before, now = self._began, read_counters()

        def rate(first: float | None, last: float | None) -> float | None:
            return None if first is None or last is None else round((last - first) / (now.at - before.at), 3)

        weights = [self._at_rest, *(it.result() for it in self._weights)]
        return Usage(
            available_at_rest_bytes=self._available_at_rest,
            available_at_peak_bytes=self.least_available,
            pss_at_rest_bytes=self._at_rest.pss_bytes,
            pss_at_peak_bytes=max(it.pss_bytes for it in weights),
            cpu=round(now.cpu_since(before), 3),
            cpu_pressure=rate(before.cpu_stall_s, now.cpu_stall_s),
            open_files=max(it.open_files for it in weights),
            disk_free_bytes=sampling.disk_free_bytes(),
            disk_bytes_per_s=rate(before.disk_bytes, now.disk_bytes),
            network_bytes_per_s=rate(before.network_bytes, now.network_bytes) or 0,
        )

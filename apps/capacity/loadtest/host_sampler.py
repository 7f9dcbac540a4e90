"""Reading the host that a trial runs on, from inside it."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import psutil

from apps.capacity.evidence import PidsUsage, Usage
from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.fleet import groups
from apps.fleet.models import Host
from apps.machine.counters import Counters, read_counters
from apps.machine.resources import read_resources
from apps.runner.agent import resource_usage
from apps.runner.agent.resource_usage import ProcessUsage


class HostSampler:
    """For one step. It is made with the host at rest."""

    def __init__(self, host: Host, thread: ThreadPoolExecutor) -> None:
        self._host = host
        self._thread = thread
        self.at_rest = resource_usage.measure_groups(groups.open_on(host))
        resources = read_resources()
        self._available_at_rest = self.min_available_bytes = resources.memory_available_bytes
        self.pids: PidsUsage | None = None
        if pids := resources.pids:
            self.pids = PidsUsage(
                limit=pids.limit,
                margin=2 * pids.reserve,
                available_at_rest=pids.available,
                available_at_peak=pids.available,
            )
        self._memory_samples: list[Future[ProcessUsage]] = []
        self._start_counters: tuple[Counters, float] | None = None

    def sample_available(self) -> None:
        resources = read_resources()
        self.min_available_bytes = min(self.min_available_bytes, resources.memory_available_bytes)
        if self.pids and resources.pids:
            self.pids.available_at_peak = min(self.pids.available_at_peak, resources.pids.available)

    def sample_process_memory(self) -> None:
        """On a thread, since it walks every process's pages, and the margin must stay watched meanwhile."""
        if not self._memory_samples or self._memory_samples[-1].done():
            self._memory_samples.append(
                self._thread.submit(resource_usage.measure_groups, list(groups.open_on(self._host)))
            )

    @property
    def memory_sample_count(self) -> int:
        return len(self._memory_samples)

    def start_counters(self) -> None:
        """Rates are counted from here."""
        self._start_counters = self._read_counters()

    def _read_counters(self) -> tuple[Counters, float]:
        """Also the CPU time of the agent's whole family. That of a process which has ended is with its parent."""
        ours_s = 0.0
        # A replaced cluster leaves the workers of its groups without their parent.
        roots = [*self._host.processes, *(ref for it in groups.open_on(self._host) for ref in it.processes)]
        for process in filter(None, map(ProcessRef.find, processes.get_process_tree(ProcessRef(*it) for it in roots))):
            with suppress(psutil.Error):
                ours_s += sum(process.cpu_times()[:4])
        return read_counters(), ours_s

    def get_usage(self) -> Usage:
        assert self._start_counters is not None
        (before, ours_before_s), (now, ours_s) = self._start_counters, self._read_counters()
        cpu, ours = now.cpu_since(before), (ours_s - ours_before_s) / (now.at - before.at) / self._host.cpus

        def rate(first: float | None, last: float | None) -> float | None:
            return None if first is None or last is None else round((last - first) / (now.at - before.at), 3)

        weights = [self.at_rest, *(it.result() for it in self._memory_samples)]
        return Usage(
            available_at_rest_bytes=self._available_at_rest,
            available_at_peak_bytes=self.min_available_bytes,
            pss_at_rest_bytes=self.at_rest.pss_bytes,
            pss_at_peak_bytes=max(it.pss_bytes for it in weights),
            cpu=round(cpu, 3),
            # Only Linux tells the CPU time of children that have ended, as every renderer has.
            cpu_of_others=round(min(cpu, max(0, cpu - ours)), 3) if psutil.LINUX else 0,
            cpu_pressure=rate(before.cpu_stall_s, now.cpu_stall_s),
            open_files=max(it.open_files for it in weights),
            disk_free_bytes=resource_usage.get_disk_free_bytes(),
            disk_bytes_per_s=rate(before.disk_bytes, now.disk_bytes),
            network_bytes_per_s=rate(before.network_bytes, now.network_bytes) or 0,
            pids=self.pids,
        )

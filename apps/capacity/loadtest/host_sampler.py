"""Sample the memory, CPU, disk and network use of the local host during a load."""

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


class LoadTestSampler:
    """Samples the host during one step. Create it while the host is idle."""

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
        self.memory_samples: list[Future[ProcessUsage]] = []
        self._start_counters: tuple[Counters, float] | None = None

    def sample_available(self) -> None:
        resources = read_resources()
        self.min_available_bytes = min(self.min_available_bytes, resources.memory_available_bytes)
        if self.pids and resources.pids:
            self.pids.available_at_peak = min(self.pids.available_at_peak, resources.pids.available)

    def sample_process_memory(self) -> None:
        """Sample the groups' PSS in a thread, since that is slow and the margin must still be checked meanwhile."""
        if not self.memory_samples or self.memory_samples[-1].done():
            open_groups = list(groups.open_on(self._host))
            self.memory_samples.append(self._thread.submit(resource_usage.measure_groups, open_groups))

    def start_counters(self) -> None:
        """Start the period over which rates are computed."""
        self._start_counters = self._read_counters()

    def _read_counters(self) -> tuple[Counters, float]:
        """Return the host's counters, and the CPU time of the agent and its descendants, including exited ones."""
        ours_s = 0.0
        # After the cluster is replaced, its groups' workers are no longer descendants of the agent.
        roots = [*self._host.processes, *(ref for group in groups.open_on(self._host) for ref in group.processes)]
        tree = processes.get_process_tree(ProcessRef(*root) for root in roots)
        for process in filter(None, map(ProcessRef.find, tree)):
            with suppress(psutil.Error):
                ours_s += sum(process.cpu_times()[:4])
        return read_counters(), ours_s

    def get_usage(self) -> Usage:
        assert self._start_counters is not None
        (before, ours_before_s), (now, ours_s) = self._start_counters, self._read_counters()
        cpu, ours = now.cpu_since(before), (ours_s - ours_before_s) / (now.at - before.at) / self._host.cpus

        def rate(first: float | None, last: float | None) -> float | None:
            return None if first is None or last is None else round((last - first) / (now.at - before.at), 3)

        samples = [self.at_rest, *(future.result() for future in self.memory_samples)]
        return Usage(
            available_at_rest_bytes=self._available_at_rest,
            available_at_peak_bytes=self.min_available_bytes,
            pss_at_rest_bytes=self.at_rest.pss_bytes,
            pss_at_peak_bytes=max(sample.pss_bytes for sample in samples),
            cpu=round(cpu, 3),
            # Only Linux reports the CPU time of exited children, which all finished renderers are.
            cpu_of_others=round(min(cpu, max(0, cpu - ours)), 3) if psutil.LINUX else 0,
            cpu_pressure=rate(before.cpu_stall_s, now.cpu_stall_s),
            open_files=max(sample.open_files for sample in samples),
            disk_free_bytes=resource_usage.get_disk_free_bytes(),
            disk_bytes_per_s=rate(before.disk_bytes, now.disk_bytes),
            network_bytes_per_s=rate(before.network_bytes, now.network_bytes) or 0,
            pids=self.pids,
        )

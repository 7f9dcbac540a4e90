"""Cumulative CPU, disk and network counters of a host. The difference between two readings gives a rate."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from apps.machine.resources import get_cgroup_folders, read_cpu_quota, read_text_or_empty


@dataclass(frozen=True)
class Counters:
    at: float
    cpu_s: float
    """Busy time, averaged over the host's CPUs."""
    quota_s: float | None
    """CPU time divided by the cgroup's quota, if it has one."""
    cpu_stall_s: float | None
    """Time in which some process was waiting for a CPU. Only Linux reports it."""
    disk_bytes: int | None
    network_bytes: int

    def cpu_since(self, before: "Counters") -> float:
        """Return the fraction in use of the host's CPUs or of the cgroup's quota, whichever is higher."""
        by_quota = self.quota_s - before.quota_s if self.quota_s is not None and before.quota_s is not None else 0
        return min(1, max(self.cpu_s - before.cpu_s, by_quota) / (self.at - before.at))

    def stall_since(self, before: "Counters") -> float | None:
        """Return the fraction of the time in which some process was waiting for a CPU."""
        if self.cpu_stall_s is None or before.cpu_stall_s is None:
            return None
        return min(1, (self.cpu_stall_s - before.cpu_stall_s) / (self.at - before.at))


def read_counters(root: Path = Path("/")) -> Counters:
    times = psutil.cpu_times(percpu=True)
    usable = [times[cpu] for cpu in os.sched_getaffinity(0) if cpu < len(times)] if psutil.LINUX else []
    usable = usable or times  # a container may be shown only its own CPUs, numbered from 0
    busy_s = sum(_sum_busy_s(cpu_times._asdict()) for cpu_times in usable) / len(usable)
    quotas = {folder: quota for folder in get_cgroup_folders(root) if (quota := read_cpu_quota(folder))}
    quota_s, pressure = None, ""
    if quotas:
        folder = min(quotas, key=quotas.__getitem__)
        used_s, pressure = _read_cgroup_cpu_s(folder), read_text_or_empty(folder / "cpu.pressure")
        quota_s = None if used_s is None else used_s / quotas[folder]
    stall = re.search(r"some .* total=(\d+)", pressure or read_text_or_empty(root / "proc/pressure/cpu"))
    disk, network = psutil.disk_io_counters(), psutil.net_io_counters()
    return Counters(
        time.monotonic(),
        busy_s,
        quota_s,
        int(stall[1]) / 1e6 if stall else None,
        disk.read_bytes + disk.write_bytes if disk else None,
        network.bytes_sent + network.bytes_recv if network else 0,
    )


def _sum_busy_s(times: dict[str, float]) -> float:
    # Steal time counts as busy, since we cannot use it. Guest time is already included in `user`.
    return sum(seconds for name, seconds in times.items() if name not in ("idle", "iowait", "guest", "guest_nice"))


def _read_cgroup_cpu_s(folder: Path) -> float | None:
    if v2 := re.search(r"usage_usec (\d+)", read_text_or_empty(folder / "cpu.stat")):
        return int(v2[1]) / 1e6
    v1 = read_text_or_empty(folder / "cpuacct.usage")
    return int(v1) / 1e9 if v1 else None

"""Slowing or stopping job starts, without changing any limit, on a host short of memory, disk, processes or CPU."""

import math
from dataclasses import dataclass

from apps.core.units import MB
from apps.fleet.models import Shortage
from apps.machine.resources import Resources

CPU_BETWEEN_STARTS_S = 0.02
SLOW_OPENING_S = 0.5
MAX_INTERVAL_S = 2
MIN_FREE_DISK = 512 * MB
_HYSTERESIS = 1.2
"""Starts resume only at this multiple of a threshold, so that they do not flap around it."""


@dataclass(frozen=True)
class HostSample:
    resources: Resources
    disk_free_bytes: int
    start_latency_s: float = 0
    cpu_busy: float | None = None
    cpu_pressure: float | None = None


@dataclass(frozen=True)
class StartPace:
    shortage: str
    """The resource that has run short, or empty. No job starts while there is one."""
    interval_s: float


def memory_share(resources: Resources) -> float:
    return resources.memory_available_bytes / resources.memory_bytes


def pids_headroom(resources: Resources) -> float:
    """Return how many more processes and threads can start, as a multiple of the reserve."""
    return resources.pids.headroom if resources.pids else math.inf


def compute_pace(sample: HostSample, emergency_memory: float, shortage_before: str) -> StartPace:
    share, cpus = memory_share(sample.resources), sample.resources.cpus
    shortage = ""
    for kind, available, minimum in (
        (Shortage.DISK, sample.disk_free_bytes, MIN_FREE_DISK),
        (Shortage.MEMORY, share, emergency_memory),
        (Shortage.PROCESSES, pids_headroom(sample.resources), 1),
    ):
        if available < minimum * (_HYSTERESIS if shortage_before == kind else 1):
            shortage = shortage or kind

    # A page takes its memory and threads after it starts. Below twice a threshold, wait longer between starts so that
    # each one's cost shows up before the next.
    by_headroom = MAX_INTERVAL_S * (2 - min(share / emergency_memory, pids_headroom(sample.resources)))
    # This grows from zero. Jumping to one start per core would halve the throughput of a host that is merely busy.
    by_latency = (sample.start_latency_s - SLOW_OPENING_S) / cpus
    return StartPace(shortage, min(MAX_INTERVAL_S, max(CPU_BETWEEN_STARTS_S / cpus, by_headroom, by_latency)))

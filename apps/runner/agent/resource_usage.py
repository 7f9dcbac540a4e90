"""Measure the resource usage of the host and of its groups' processes."""

import shutil
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil
from django.conf import settings

from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.fleet.models import Group, GroupState
from apps.fleet.start_pacing import HostSample
from apps.machine.counters import read_counters
from apps.machine.resources import read_resources

CPU_WINDOW_S = 4
"""CPU usage over a shorter window is mostly noise."""


class HostSampler:
    def __init__(self) -> None:
        self._counters = read_counters()
        self._cpu: tuple[float | None, float | None] = None, None

    def sample(self, groups: Iterable[Group]) -> HostSample:
        if time.monotonic() - self._counters.at >= CPU_WINDOW_S:
            before, self._counters = self._counters, read_counters()
            self._cpu = self._counters.cpu_since(before), self._counters.stall_since(before)
        latency_s = max((group.start_latency_s for group in groups if group.state == GroupState.ACTIVE), default=0)
        return HostSample(read_resources(), get_disk_free_bytes(), latency_s, *self._cpu)


def get_disk_free_bytes() -> int:
    free = []
    for folder in settings.WATCHED_FOLDERS:
        with suppress(OSError):  # a shared folder that is unavailable must not crash every host's agent
            free.append(shutil.disk_usage(folder).free)
    return min(free)


class ProcessUsage(NamedTuple):
    pss_bytes: int
    open_files: int


def measure_groups(groups: Iterable[Group]) -> ProcessUsage:
    tree = processes.get_process_tree(ref for group in groups for ref in group.process_refs)
    return _measure_processes(tree, with_renderers=True)


def _measure_processes(refs: Iterable[ProcessRef], *, with_renderers: bool) -> ProcessUsage:
    pss = files = 0
    for process in filter(None, map(ProcessRef.find, refs)):
        with suppress(psutil.Error):
            if with_renderers or "--type=renderer" not in " ".join(process.cmdline()):
                # PSS counts shared pages once. macOS has none.
                pss += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
                files += process.num_fds()
    return ProcessUsage(pss, files)


class MemorySampler:
    """Measures groups' memory. It caches their process trees, which cost more to find than to measure."""

    def __init__(self) -> None:
        self._trees: dict[int, processes.ProcessTree] = {}

    def keep_only(self, group_ids: Collection[int]) -> None:
        self._trees = {pk: tree for pk, tree in self._trees.items() if pk in group_ids}

    def residual_bytes(self, group: Group, *, is_idle: bool) -> int:
        """Return the memory that the group keeps between jobs. Renderers count only while it runs no job."""
        tree = self._trees.setdefault(group.pk, processes.ProcessTree(group.process_refs))
        return _measure_processes(tree.refresh(), with_renderers=is_idle).pss_bytes

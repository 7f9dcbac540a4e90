"""Kill one process before memory runs out, where the kernel's OOM killer would kill the whole host.

With cgroup v2's `memory.oom.group` set to 1, the kernel kills every process of a cgroup together. Kubernetes 1.28 and
later set it on every container, and a container cannot unset it. A job sees the guard's kill as it would the kernel's.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from apps.core.system import background, processes
from apps.core.system.processes import ProcessRef
from apps.core.units import MB
from apps.machine.resources import Resources, get_cgroup_folders, read_resources, read_text_or_empty

logger = logging.getLogger(__name__)

_RESERVE_OF_MARGIN = 0.75
_MAX_RESERVE_BYTES = 512 * MB
_MAX_GROWTH_BYTES_PER_CPU_S = 2048 * MB
_MIN_INTERVAL_S = 0.01
_MAX_INTERVAL_S = 1
_EXIT_WAIT_S = 0.2
_RENDERER_BIAS = 0.3
"""A renderer counts as larger by this share of the limit, like the `oom_score_adj` of 300 that Chromium gives it."""
_MIN_OTHER_BYTES = 256 * MB
"""Killing any other process ends all jobs of its browser, which is not worth it for less."""


class KillCandidate(NamedTuple):
    ref: ProcessRef
    private_bytes: int
    is_renderer: bool


def kernel_kills_whole_cgroup(root: Path = Path("/")) -> bool:
    """Return true if `memory.oom.group` is set on this process's cgroup or on one above it."""
    return any(read_text_or_empty(folder, "memory.oom.group") == "1" for folder in get_cgroup_folders(root))


def get_headroom_bytes(host: Resources, margin: float) -> float:
    """Return how much more memory may be used before the guard kills. Starts have stopped earlier, at the margin."""
    return host.memory_available_bytes - min(_MAX_RESERVE_BYTES, host.memory_bytes * margin * _RESERVE_OF_MARGIN)


def choose_victim(candidates: Iterable[KillCandidate], memory_bytes: int) -> KillCandidate | None:
    """Return the largest renderer, unless another process is far larger."""
    worth_killing = (each for each in candidates if each.is_renderer or each.private_bytes >= _MIN_OTHER_BYTES)
    bias = memory_bytes * _RENDERER_BIAS
    return max(worth_killing, key=lambda each: each.private_bytes + (bias if each.is_renderer else 0), default=None)


class OomGuard:
    """Watches memory for the whole host, so that its browsers do not each lose a page to the same shortage."""

    def __init__(self, margin: float, group_processes: Callable[[], Iterable[ProcessRef]]) -> None:
        """Only `group_processes` and their descendants are ever killed."""
        self._margin = margin
        self._group_processes = group_processes
        self._stopped = threading.Event()

    def start_if_needed(self) -> None:
        if kernel_kills_whole_cgroup():
            logger.info("memory.oom.group is set, so the agent will kill the largest page before memory runs out.")
            background.start_thread("oom-guard", self._run)

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        interval_s = 0.0
        while not self._stopped.wait(interval_s):
            host = read_resources()
            if (headroom := get_headroom_bytes(host, self._margin)) > 0:
                # Look again before pages that allocate at full speed could have used up the headroom.
                safe_s = headroom / (max(1, host.cpus) * _MAX_GROWTH_BYTES_PER_CPU_S)
                interval_s = min(_MAX_INTERVAL_S, max(_MIN_INTERVAL_S, safe_s))
            elif victim := choose_victim(self._candidates(), host.memory_bytes):
                self._kill(victim, host)
                interval_s = 0
            else:
                interval_s = _EXIT_WAIT_S

    def _candidates(self) -> Iterator[KillCandidate]:
        for ref in processes.get_process_tree(self._group_processes()):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(ref.pid)
                memory, command = process.memory_info(), " ".join(process.cmdline())
                yield KillCandidate(ref, memory.rss - memory.shared, "--type=renderer" in command)

    def _kill(self, victim: KillCandidate, host: Resources) -> None:
        if not victim.ref.status():
            return
        victim.ref.kill()
        logger.warning(
            "Only %d MB of memory was left, so %s (pid %d, %d MB) was killed to prevent an OOM kill of the whole host.",
            host.memory_available_bytes // MB,
            "the largest renderer" if victim.is_renderer else "the largest process of a group",
            victim.ref.pid,
            victim.private_bytes // MB,
        )
        self._wait_for_memory(host)

    def _wait_for_memory(self, before: Resources) -> None:
        """Give the victim's memory time to return, unless other pages are using up the reserve meanwhile."""
        for _ in range(round(_EXIT_WAIT_S / _MIN_INTERVAL_S)):
            host = read_resources()
            has_recovered = get_headroom_bytes(host, self._margin) > 0
            if has_recovered or host.memory_available_bytes < before.memory_available_bytes / 2:
                return
            self._stopped.wait(_MIN_INTERVAL_S)

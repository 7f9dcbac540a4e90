"""Processes known by id and start time, so that a reused id is never mistaken for one of ours."""

import contextlib
import os
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

import psutil

_POLL_S = 0.02


class ProcessRef(NamedTuple):
    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> "ProcessRef":
        return cls(pid, _started(psutil.Process(pid)))

    def find(self) -> psutil.Process | None:
        """The process, if it still runs. A zombie does not."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(_started(process) - self.started) < 0.005 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def _started(process: psutil.Process) -> float:
    # Linux counts from boot, and psutil adds a boot time that moves whenever the wall clock is set.
    return round(process.create_time() - (psutil.boot_time() if psutil.LINUX else 0), 2)


def family(refs: Iterable[ProcessRef]) -> list[ProcessRef]:
    """Those of the processes that still run, with all their descendants."""
    found: dict[int, ProcessRef] = {}
    # The eldest first: finding descendants reads every process, and an ancestor's include those of the rest.
    for ref in sorted(refs, key=lambda ref: (ref.started, ref.pid)):
        if ref.pid not in found and (process := ref.find()):
            found[ref.pid] = ref
            with contextlib.suppress(psutil.Error):
                for child in process.children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        found[child.pid] = ProcessRef(child.pid, _started(child))
    return list(found.values())


def collect_orphans(children: Collection[int]) -> None:
    """Pid 1 inherits every orphan, and nobody else would collect them. `children` are those that it waits for."""
    for child in psutil.Process().children():
        if child.pid not in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)


def wait_gone(refs: Iterable[ProcessRef], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    left = list(refs)
    while (left := [ref for ref in left if ref.find()]) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return not left


def kill(refs: Iterable[ProcessRef], timeout_s: float = 5) -> bool:
    """Kills the processes and their descendants, and says whether all are known dead."""
    doomed = family(refs)
    for ref in doomed:
        if process := ref.find():
            with contextlib.suppress(psutil.Error):
                process.kill()
    return wait_gone(doomed, timeout_s)

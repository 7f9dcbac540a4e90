"""Processes known by id and start time, so that a reused id is never mistaken for one of ours."""

import contextlib
import io
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import psutil

_POLL_S = 0.02
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_STATUSES = {b"Z": psutil.STATUS_ZOMBIE, b"X": psutil.STATUS_ZOMBIE, b"T": psutil.STATUS_STOPPED}


class _ProcessStat(NamedTuple):
    started: float
    status: str
    parent: int


class ProcessRef(NamedTuple):
    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> "ProcessRef":
        if not (facts := _read_stat(pid)):
            raise psutil.NoSuchProcess(pid)
        return cls(pid, facts.started)

    def status(self) -> str | None:
        """None unless it still runs. A zombie does not."""
        facts = _read_stat(self.pid)
        if facts and abs(facts.started - self.started) < 0.005 and facts.status != psutil.STATUS_ZOMBIE:
            return facts.status
        return None

    def find(self) -> psutil.Process | None:
        """The process, if it still runs."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self.status():
                return process
        return None


def _read_stat(pid: int) -> _ProcessStat | None:
    with contextlib.suppress(psutil.Error, OSError, IndexError):
        if not psutil.LINUX:
            process = psutil.Process(pid)
            return _ProcessStat(round(process.create_time(), 2), process.status(), process.ppid())
        # psutil reads four files for this, and adds a boot time that moves whenever the wall clock is set.
        with io.FileIO(f"/proc/{pid}/stat") as file:
            fields = file.read().rpartition(b")")[2].split(maxsplit=20)
        status = _STATUSES.get(fields[0], psutil.STATUS_RUNNING)
        return _ProcessStat(round(int(fields[19]) / _TICKS_PER_S, 2), status, int(fields[1]))
    return None


def get_process_tree(refs: Iterable[ProcessRef]) -> list[ProcessRef]:
    """Those of the processes that still run, with all their descendants. The eldest come first."""
    return ProcessTree(refs).refresh()


class ProcessTree:
    """Processes and their descendants, orphans too. After the first count it reads only the processes that are new."""

    def __init__(self, refs: Iterable[ProcessRef] = ()) -> None:
        self.members = list(refs)
        self._unrelated_pids: set[int] = set()

    def add(self, ref: ProcessRef) -> None:
        self.members.append(ref)
        self._unrelated_pids.clear()

    def refresh(self, *, full_scan: bool = False) -> list[ProcessRef]:
        """`afresh` also finds a descendant that took a stranger's id between two counts."""
        found = {ref.pid: ref for ref in self.members if ref.status()}
        if found:
            pids = set(psutil.pids())
            children = defaultdict(list)
            for pid in pids - found.keys() - (set() if full_scan else self._unrelated_pids):
                if facts := _read_stat(pid):
                    children[facts.parent].append(ProcessRef(pid, facts.started))
            for parent in (parents := list(found.values())):
                # One that is older than its parent is the child of an earlier process with that id.
                its = [it for it in children.pop(parent.pid, ()) if it.started >= parent.started]
                found |= {it.pid: it for it in its}
                parents += its
            self._unrelated_pids = pids - found.keys()
        self.members = sorted(found.values(), key=lambda ref: (ref.started, ref.pid))
        return self.members


def reap_orphans(children: Collection[int]) -> None:
    """Pid 1 inherits every orphan, and nobody else would collect them. `children` are those that it waits for."""
    for child in psutil.Process().children():
        if child.pid not in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)


def wait_for_exit(refs: Iterable[ProcessRef], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    left = list(refs)
    while (left := [ref for ref in left if ref.status()]) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return not left


def kill(refs: Iterable[ProcessRef], timeout_s: float = 5) -> bool:
    """Kills the processes and their descendants, and says whether all are known dead."""
    doomed = get_process_tree(refs)
    for ref in doomed:
        if process := ref.find():
            with contextlib.suppress(psutil.Error):
                process.kill()
    return wait_for_exit(doomed, timeout_s)

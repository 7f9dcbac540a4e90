"""Find and kill processes. They are identified by pid and start time, so a reused pid is never mistaken for ours."""

import contextlib
import os
import signal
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
        if not (stat := _read_stat(pid)):
            raise psutil.NoSuchProcess(pid)
        return cls(pid, stat.started)

    def status(self) -> str | None:
        """Return the psutil status, or None if the process has exited or is a zombie."""
        stat = _read_stat(self.pid)
        if stat and abs(stat.started - self.started) < 0.005 and stat.status != psutil.STATUS_ZOMBIE:
            return stat.status
        return None

    def find(self) -> psutil.Process | None:
        """Return the process, if it is still running."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self.status():
                return process
        return None

    def kill(self, signal_number: int = signal.SIGKILL) -> None:
        """Send the signal, if the process is still running."""
        if process := self.find():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal_number)


def read_proc_file(path: str) -> bytes:
    """Read a file of /proc or of a cgroup. A file object would make twice as many system calls."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = b""
        while chunk := os.read(descriptor, 16_384):
            content += chunk
        return content
    finally:
        os.close(descriptor)


def _read_stat(pid: int) -> _ProcessStat | None:
    with contextlib.suppress(psutil.Error, OSError, IndexError):
        if not psutil.LINUX:
            process = psutil.Process(pid)
            return _ProcessStat(round(process.create_time(), 2), process.status(), process.ppid())
        # psutil reads four files for this, and adds a boot time that moves whenever the wall clock is set.
        fields = read_proc_file(f"/proc/{pid}/stat").rpartition(b")")[2].split(maxsplit=20)
        status = _STATUSES.get(fields[0], psutil.STATUS_RUNNING)
        return _ProcessStat(round(int(fields[19]) / _TICKS_PER_S, 2), status, int(fields[1]))
    return None


def list_session(session_id: int) -> list[int]:
    """Return the pids of a session's processes."""
    members = []
    for pid in psutil.pids():
        try:
            if os.getsid(pid) == session_id:
                members.append(pid)
        except OSError:  # for hundreds of processes, `contextlib.suppress` would take most of the time
            continue
    return members


def get_process_tree(refs: Iterable[ProcessRef]) -> list[ProcessRef]:
    """Return the given processes that are still running, and all their descendants, oldest first."""
    return ProcessTree(refs).refresh()


class ProcessTree:
    """Tracks processes and their descendants, even orphaned ones. A refresh reads only members and new pids."""

    def __init__(self, refs: Iterable[ProcessRef] = ()) -> None:
        self.members = list(refs)
        self._unrelated_pids: set[int] = set()

    def add(self, ref: ProcessRef) -> None:
        self.members.append(ref)
        self._unrelated_pids.clear()

    def refresh(self, *, full_scan: bool = False) -> list[ProcessRef]:
        """Update and return `members`. A `full_scan` also finds a descendant that reused an unrelated process's pid."""
        running = {ref.pid: ref for ref in self.members if ref.status()}
        if running:
            pids = set(psutil.pids())
            children = defaultdict(list)
            for pid in pids - running.keys() - (set() if full_scan else self._unrelated_pids):
                if stat := _read_stat(pid):
                    children[stat.parent].append(ProcessRef(pid, stat.started))
            for parent in (parents := list(running.values())):
                # A process that is older than its parent is the child of an earlier process with the same pid.
                own_children = [child for child in children.pop(parent.pid, ()) if child.started >= parent.started]
                running |= {child.pid: child for child in own_children}
                parents += own_children
            self._unrelated_pids = pids - running.keys()
        self.members = sorted(running.values(), key=lambda ref: (ref.started, ref.pid))
        return self.members


def reap_orphans(children: Collection[int]) -> None:
    """Reap the exited orphans that pid 1 inherits. Skip `children`, which the caller waits for itself."""
    for child in psutil.Process().children():
        if child.pid not in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)


def wait_for_exit(refs: Iterable[ProcessRef], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while (refs := [ref for ref in refs if ref.status()]) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return not refs


def kill(refs: Iterable[ProcessRef], timeout_s: float = 5) -> bool:
    """Kill the processes and their descendants, and return true if all have exited."""
    targets = get_process_tree(refs)
    for ref in targets:
        ref.kill()
    return wait_for_exit(targets, timeout_s)

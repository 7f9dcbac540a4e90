"""A django-q2 cluster, as the agent's child."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

import psutil

from apps.core.system import processes
from apps.core.system.processes import ProcessRef

_REFRESH_INTERVAL_S = 10
_MAX_KILL_PASSES = 5
_WAIT_FOR_START = ("/bin/sh", "-c", 'read -r word && exec "$@" </dev/null', "sh")
_DIE_WITH_PARENT = ("/bin/sh", "-c", '"$@" </dev/null & read -r word; kill -s KILL 0', "sh")
"""The pipe closes when its holder dies, and 0 is the cluster's own process group."""


class Cluster:
    """It waits for `begin`, and ends if the agent does first: no later agent could find one that is not on record."""

    def __init__(
        self, queue: str, workers: int, *, preload: Sequence[str] = (), dies_with_parent: bool = False
    ) -> None:
        """`preload` names its tasks' modules.

        One that is `tethered` needs neither record nor `begin`: it starts at once, and dies with this process.
        """
        shell = _DIE_WITH_PARENT if dies_with_parent else _WAIT_FOR_START
        self.workers = workers
        self._child = subprocess.Popen(
            # -P and the path: a package named `apps` in the working folder must not stand in for ours.
            [*shell, sys.executable, "-P", "-m", "apps.runner.djangoq.qcluster", *preload],
            env=os.environ
            | {
                "PYTHONPATH": os.pathsep.join(sys.path),
                "_LOADLINE_QUEUE": queue,
                "_LOADLINE_WORKERS": str(workers),
            },
            stdin=subprocess.PIPE,
            start_new_session=True,  # or Ctrl-C would reach the drivers and fail running jobs
        )
        self.started = self._refreshed_at = time.monotonic()
        self.pid = self._child.pid
        self._tree = processes.ProcessTree([ProcessRef.of(self.pid)])
        self._frozen_since: dict[ProcessRef, float] = {}

    def begin(self) -> None:
        """Call it once `members` have been recorded. Harmless when repeated."""
        if self._child.stdin and not self._child.stdin.closed:
            self.started = time.monotonic()
            with contextlib.suppress(BrokenPipeError), self._child.stdin as word:
                word.write(b"\n")

    @property
    def has_exited(self) -> bool:
        return self._child.poll() is not None

    def members(self, *, fresh: bool = False) -> list[ProcessRef]:
        """Its processes. They are counted now and then, because orphans cannot be found from a parent that died."""
        if fresh or len(self._tree.members) <= 2 or time.monotonic() - self._refreshed_at > _REFRESH_INTERVAL_S:
            self._tree.refresh(full_scan=fresh)
            self._refreshed_at = time.monotonic()
        return self._tree.members

    def frozen_s(self, *, exclude: Collection[ProcessRef]) -> float:
        """The longest that a process of django-q2's own has been seen stopped. It would never take a task again."""
        now = time.monotonic()
        own = (ref for ref in self.members() if ref not in exclude and _get_process_group(ref.pid) == self.pid)
        self._frozen_since = {
            ref: self._frozen_since.get(ref, now) for ref in own if ref.status() == psutil.STATUS_STOPPED
        }
        return now - min(self._frozen_since.values(), default=now)

    @property
    def is_any_frozen(self) -> bool:
        """As of the last `frozen_s`."""
        return bool(self._frozen_since)

    def kill(self, *, sparing: Collection[ProcessRef] = ()) -> None:
        kill(self.members(fresh=True), sparing=sparing)
        self._child.wait()
        if self._child.stdin:
            self._child.stdin.close()


def kill(members: Iterable[ProcessRef], *, sparing: Collection[ProcessRef] = ()) -> None:
    """Kills a cluster, but for the workers that are spared and what they started."""
    members = processes.get_process_tree(members)
    # A worker that was forked after the count, and then orphaned, is known only by the cluster's process group.
    process_groups = {_get_process_group(ref.pid) for ref in members} - {None, os.getpgrp()}
    # Until it is dead, the sentinel replaces each worker that dies, so one pass is not enough.
    for _ in range(_MAX_KILL_PASSES):
        doomed = set(processes.get_process_tree([*members, *_find_in_process_groups(process_groups)])) - set(
            processes.get_process_tree(sparing)
        )
        if not doomed:
            return
        for process in filter(None, map(ProcessRef.find, doomed)):
            with contextlib.suppress(psutil.Error):
                process.kill()
        if not processes.wait_for_exit(doomed, 5):
            return


def _find_in_process_groups(process_groups: Collection[int | None]) -> Iterator[ProcessRef]:
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            if _get_process_group(pid) in process_groups:
                yield ProcessRef.of(pid)


def _get_process_group(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getpgid(pid)
    return None

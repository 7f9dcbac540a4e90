"""Start, monitor and kill a django-q2 cluster as a child process."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import IO, NamedTuple

import psutil
from django import db

from apps.core.system import processes
from apps.core.system.forking import ForkedProcess
from apps.core.system.processes import ProcessRef
from apps.runner.djangoq import qcluster

_REFRESH_INTERVAL_S = 10
_MAX_KILL_PASSES = 5
_WAIT_FOR_START = ("/bin/sh", "-c", 'read -r word && exec "$@" </dev/null', "sh")
_DIE_WITH_PARENT = ("/bin/sh", "-c", '"$@" </dev/null & read -r word; kill -s KILL 0', "sh")
"""The pipe closes when the parent dies, and `kill 0` signals the cluster's own process group."""


class ClusterProcess(NamedTuple):
    """A child process that becomes a cluster, and the pipe to its standard input."""

    child: subprocess.Popen[bytes] | ForkedProcess
    stdin: IO[bytes]


@contextlib.contextmanager
def fork_process(preload: Sequence[str]) -> Iterator[ClusterProcess]:
    """Fork a process for a later `Cluster`, so that the cluster shares the modules that this process has imported.

    Call it before any thread starts: a fork copies the locks that other threads hold, and nothing releases the copies.
    """
    db.connections.close_all()
    reader, writer = os.pipe()
    child = ForkedProcess("qcluster", partial(qcluster.main_when_forked, preload), stdin=reader)
    os.close(reader)
    with os.fdopen(writer, "wb") as stdin:  # a process that no cluster has used exits when this closes
        yield ClusterProcess(child, stdin)


def _spawn_process(queue: str, workers: int, preload: Sequence[str], shell: Sequence[str]) -> ClusterProcess:
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "_LOADLINE_QUEUE": queue, "_LOADLINE_WORKERS": str(workers)}
    child = subprocess.Popen(
        # -P and PYTHONPATH: a package named `apps` in the working folder must not stand in for ours.
        [*shell, sys.executable, "-P", "-m", qcluster.__name__, *preload],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        start_new_session=True,  # or Ctrl-C would reach the drivers and fail running jobs
    )
    assert child.stdin
    return ClusterProcess(child, child.stdin)


class Cluster:
    """A cluster that starts only at `begin`, and exits if the agent dies before that.

    The agent records the cluster's processes first, because a later agent could not find unrecorded ones.
    """

    def __init__(
        self,
        queue: str,
        workers: int,
        *,
        preload: Sequence[str] = (),
        dies_with_parent: bool = False,
        forked: ClusterProcess | None = None,
    ) -> None:
        """It runs in the `forked` process, or else in a new interpreter. `preload` names the modules of its tasks.

        With `dies_with_parent` it needs no `begin`: it starts at once, and is killed when this process ends.
        """
        shell = _DIE_WITH_PARENT if dies_with_parent else _WAIT_FOR_START
        self._child, self._stdin = forked or _spawn_process(queue, workers, preload, shell)
        self._queue = queue
        self.workers = workers
        self.started = self._refreshed_at = time.monotonic()
        self.pid = self._child.pid
        self._tree = processes.ProcessTree([ProcessRef.of(self.pid)])
        self._frozen_since: dict[ProcessRef, float] = {}

    def begin(self) -> None:
        """Start the cluster, once its `members` have been recorded. Later calls do nothing."""
        if not self._stdin.closed:
            self.started = time.monotonic()
            with contextlib.suppress(BrokenPipeError), self._stdin as pipe:
                pipe.write(f"{self.workers} {self._queue}\n".encode())

    @property
    def has_exited(self) -> bool:
        return self._child.poll() is not None

    def members(self, *, fresh: bool = False) -> list[ProcessRef]:
        """Return its processes. The list is refreshed regularly, since orphans cannot be found from a dead parent."""
        if fresh or len(self._tree.members) <= 2 or time.monotonic() - self._refreshed_at > _REFRESH_INTERVAL_S:
            self._tree.refresh(full_scan=fresh)
            self._refreshed_at = time.monotonic()
        return self._tree.members

    def frozen_s(self, *, exclude: Collection[ProcessRef]) -> float:
        """Return the longest time for which one of django-q2's own processes has been seen stopped."""
        now = time.monotonic()
        own = (ref for ref in self.members() if ref not in exclude and _get_process_group(ref.pid) == self.pid)
        self._frozen_since = {
            ref: self._frozen_since.get(ref, now) for ref in own if ref.status() == psutil.STATUS_STOPPED
        }
        return now - min(self._frozen_since.values(), default=now)

    @property
    def is_any_frozen(self) -> bool:
        """True if the last call of `frozen_s` saw a stopped process."""
        return bool(self._frozen_since)

    def kill(self, *, sparing: Collection[ProcessRef] = ()) -> None:
        kill(self.members(fresh=True), sparing=sparing)
        self._child.wait()
        self._stdin.close()


def kill(members: Iterable[ProcessRef], *, sparing: Collection[ProcessRef] = ()) -> None:
    """Kill a cluster, except for the workers in `sparing` and their descendants."""
    members = processes.get_process_tree(members)
    # A worker that was forked after the last refresh, and then orphaned, is found only by its process group.
    process_groups = {_get_process_group(ref.pid) for ref in members} - {None, os.getpgrp()}
    # django-q2's sentinel replaces each worker that dies until it is dead itself, so one pass is not enough.
    for _ in range(_MAX_KILL_PASSES):
        found = processes.get_process_tree([*members, *_find_in_process_groups(process_groups)])
        if not (targets := set(found) - set(processes.get_process_tree(sparing))):
            return
        for ref in targets:
            ref.kill()
        if not processes.wait_for_exit(targets, 5):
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

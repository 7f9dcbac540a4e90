"""A host's django-q2 cluster, as the agent's child."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterable

from django.db import transaction
from django_q.tasks import async_task

from apps.core import processes
from apps.core.processes import ProcessRef
from apps.fleet import groups, planning
from apps.fleet.models import Group, Host
from apps.policies.models import Release
from apps.runner.broker import NotifyBroker

_CENSUS_S = 10


class Cluster:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._broker = NotifyBroker(list_key=host.queue)
        self._child = subprocess.Popen(
            # -P and the path: a package named `apps` in the working folder must not stand in for ours.
            [sys.executable, "-P", "-m", "django", "qcluster", "--skip-checks"],
            env=os.environ
            | {
                "PYTHONPATH": os.pathsep.join(sys.path),
                "_LOADLINE_QUEUE": host.queue,
                "_LOADLINE_WORKERS": str(planning.most_groups(host.limit)),
            },
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # or Ctrl-C would reach the drivers and fail running jobs
        )
        self.started = self._counted = time.monotonic()
        self._members = [ProcessRef.of(self._child.pid)]

    @property
    def has_exited(self) -> bool:
        return self._child.poll() is not None

    def members(self, *, fresh: bool = False) -> list[ProcessRef]:
        """Its processes. They are counted now and then, because orphans cannot be found from a parent that died."""
        if fresh or len(self._members) <= 2 or time.monotonic() - self._counted > _CENSUS_S:
            self._members, self._counted = processes.family(self._members), time.monotonic()
        return self._members

    @transaction.atomic
    def open_group(self, release: Release, pool: str) -> Group:
        group = groups.ask_for(self._host, release, pool)
        async_task("apps.runner.group.run_group", group.pk, broker=self._broker)
        return group

    def kill(self, *, sparing: Collection[ProcessRef] = ()) -> None:
        """Kills it, but for the workers that are spared and what they started."""
        spared = processes.family(sparing)
        doomed = set(self.members(fresh=True)) - set(spared)
        if spared:
            for process in filter(None, map(ProcessRef.find, doomed)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
        else:
            kill_with_siblings(doomed)
        self._child.wait()


def kill_with_siblings(refs: Iterable[ProcessRef]) -> None:
    """Also kills their process groups, which hold any worker that was forked since they were counted."""
    doomed = processes.family(refs)
    for ref in doomed:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if ref.find() and (process_group := os.getpgid(ref.pid)) != os.getpgrp():
                os.killpg(process_group, signal.SIGKILL)
    processes.kill(doomed)

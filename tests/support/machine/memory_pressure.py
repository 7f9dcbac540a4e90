"""Real memory pressure: a process that takes the memory of a test's own cgroup, and of nothing larger."""

import contextlib
import os
import subprocess
import sys
import time

import pytest

from apps.jobspec.attempt import MB
from apps.machine.resources import read_resources
from tests.support.machine import cgroups
from tests.support.system import CHECKOUT, LOADLINE, System

MEMORY = 3000 * MB
THRESHOLD = 0.25
_LEFT = 0.2


def _on_two_cpus():
    """The few jobs that fit in its memory could not keep more of them busy."""
    return "taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))


@contextlib.contextmanager
def small_system(env):
    """Gives it and its cgroup, which is None where this user cannot make one."""
    with contextlib.ExitStack() as stack:
        cgroup = None
        with contextlib.suppress(cgroups.NoCgroup):
            cgroup = stack.enter_context(cgroups.limited_to(MEMORY))
        command = cgroup.enclosing((*_on_two_cpus(), *LOADLINE)) if cgroup else LOADLINE
        own = {"LOADLINE_EMERGENCY_MEMORY": str(THRESHOLD)} if cgroup else {}
        yield stack.enter_context(System(command=command, env=env | own)), cgroup


@contextlib.contextmanager
def pressure_in(cgroup, seconds=600):
    """Keeps it past the threshold until the block ends, or for so long. Gives the process."""
    if cgroup is None:
        pytest.skip("Memory pressure needs a memory cgroup, and this user cannot make one.")
    with subprocess.Popen(cgroup.enclosing([sys.executable, "-m", __name__, str(seconds)]), cwd=CHECKOUT) as process:
        try:
            yield process
        finally:
            process.kill()
    assert cgroup.killed == 0


def _take(seconds):
    taken, until = [], float("inf")
    while time.monotonic() < until:
        now = read_resources()
        assert now.memory_bytes <= MEMORY
        if now.memory_available_bytes < THRESHOLD * MEMORY:
            until = min(until, time.monotonic() + seconds)
        if now.memory_available_bytes > _LEFT * MEMORY:
            taken.append(b"x" * 30 * MB)
        else:
            time.sleep(0.05)


if __name__ == "__main__":
    _take(float(sys.argv[1]))

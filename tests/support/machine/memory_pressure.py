"""Create real memory pressure, with a process that fills a test's own cgroup and nothing larger."""

import contextlib
import os
import subprocess
import sys
import time

import pytest

from apps.core.units import MB
from apps.machine.resources import read_resources
from tests.support.machine import cgroups
from tests.support.system import CHECKOUT, LOADLINE, System

MEMORY = 3000 * MB
THRESHOLD = 0.25
_LEFT = 0.2


def _on_two_cpus():
    """Return a command prefix for two CPUs. The few jobs that fit in the cgroup could not keep more busy."""
    return "taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))


@contextlib.contextmanager
def small_system(env):
    """Yield a system in a small memory cgroup, and the cgroup. That is None where this user cannot create one."""
    with contextlib.ExitStack() as stack:
        cgroup = None
        with contextlib.suppress(cgroups.NoCgroup):
            cgroup = stack.enter_context(cgroups.limited_to(MEMORY))
        command = cgroup.around((*_on_two_cpus(), *LOADLINE)) if cgroup else LOADLINE
        own = {"LOADLINE_EMERGENCY_MEMORY": str(THRESHOLD)} if cgroup else {}
        yield stack.enter_context(System(command=command, env=env | own)), cgroup


@contextlib.contextmanager
def pressure_in(cgroup, seconds=600):
    """Keep the cgroup's free memory below the threshold until the block ends, or for `seconds`. Yield the process."""
    if cgroup is None:
        pytest.skip("Memory pressure needs a memory cgroup, and this user cannot make one.")
    with subprocess.Popen(cgroup.around([sys.executable, "-m", __name__, str(seconds)]), cwd=CHECKOUT) as process:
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

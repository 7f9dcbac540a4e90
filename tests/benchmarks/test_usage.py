"""The benchmarks count a group's processes under the right roles, with and without Playwright's driver."""

import os
import subprocess
import sys

import pytest

from apps.core.system.processes import ProcessRef
from benchmarks.support import usage

WORKER, DRIVER, BROWSER = ProcessRef(10, 1.0), ProcessRef(30, 3.0), ProcessRef(20, 2.0)


@pytest.mark.parametrize(
    "expected",
    [{}, {"worker": WORKER, "browser": BROWSER}, {"worker": WORKER, "driver": DRIVER, "browser": BROWSER}],
    ids=["starting", "without a driver", "with a driver"],
)
def test_the_recorded_processes_of_a_group_get_their_roles(expected):
    assert usage.group_processes(list(expected), [list(process) for process in expected.values()]) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="psutil reports the CPU time of exited children only on Linux")
def test_the_cpu_time_of_an_exited_driver_is_not_counted_as_its_workers():
    parts = {ProcessRef.of(os.getpid()): "workers"}
    before = usage.cpu_s(parts)
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    used = usage.cpu_s(parts) - before
    assert used["drivers"] > 0.4 > used["workers"]

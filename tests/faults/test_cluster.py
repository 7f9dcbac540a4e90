"""Killing a cluster whose sentinel goes on forking workers."""

import select
import subprocess
import sys

import psutil

from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.runner.djangoq import cluster
from tests.support.waiting import until

SENTINEL = """
import os, time
for _ in range(300):
    if not os.fork():
        break
    time.sleep(0.002)
time.sleep(60)
"""


def test_a_worker_forked_during_the_kill_dies_too_and_a_spared_one_lives():
    # Each of its processes holds the pipe, so the pipe ends only once all are dead.
    command = [sys.executable, "-S", "-c", SENTINEL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as sentinel:
        spared = ProcessRef.of(until(psutil.Process(sentinel.pid).children)[0].pid)
        cluster.kill([ProcessRef.of(sentinel.pid)], sparing=[spared])
        assert spared.find()
        processes.kill([spared])
        assert select.select([sentinel.stdout], [], [], 20)[0]

"""Identifying processes and tracking their descendants."""

import signal
import subprocess

import psutil
import pytest

from apps.core.system import processes
from apps.core.system.processes import ProcessRef, ProcessTree
from tests.support.waiting import until


@pytest.fixture
def shell():
    """Yield a shell that starts a child for each line of input, and prints the child's pid."""
    script = "while read -r line; do sleep 600 & echo $!; done"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as running:
        running.tree = ProcessTree([ProcessRef.of(running.pid)])
        yield running
        processes.kill(running.tree.members)


def child_of(shell):
    shell.stdin.write(b"\n")
    return ProcessRef.of(int(shell.stdout.readline()))


def test_a_tree_gains_new_children_and_keeps_orphans(shell):
    (parent,) = shell.tree.refresh()
    child = child_of(shell)
    assert set(shell.tree.refresh()) == {parent, child}
    shell.kill()
    until(lambda: shell.tree.refresh() == [child], 30)


def test_a_refresh_reads_only_members_and_new_processes(shell, monkeypatch):
    shell.tree.refresh()
    known, read, facts = set(psutil.pids()), [], processes._read_stat
    shell.tree.refresh()
    monkeypatch.setattr(processes, "_read_stat", lambda pid: read.append(pid) or facts(pid))
    shell.tree.refresh()
    assert known.intersection(read) == {shell.pid}


def test_a_process_is_known_by_its_start_and_is_gone_as_a_zombie(shell):
    ref = ProcessRef.of(shell.pid)
    assert ref._replace(started=ref.started - 1).find() is None
    shell.send_signal(signal.SIGSTOP)
    until(lambda: ref.status() == psutil.STATUS_STOPPED, 30)
    shell.kill()
    until(lambda: ref.find() is None, 30)
    assert psutil.pid_exists(shell.pid)

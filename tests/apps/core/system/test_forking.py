"""A forked child inherits the parent's modules, and none of its locks, signal handlers or session."""

import json
import subprocess
import sys

from tests.support.system import CHECKOUT

# In an interpreter of its own, since pytest's may have threads.
_SCRIPT = """
import fcntl, json, os, signal, sys
from apps.core.system.forking import ForkedProcess

def report():
    print(json.dumps({"leads_its_session": os.getsid(0) == os.getpid()}), flush=True)
    sys.stdin.read()

lock = open(sys.argv[1], "w")
fcntl.flock(lock, fcntl.LOCK_EX)
signal.signal(signal.SIGTERM, lambda *_: None)
reader, writer = os.pipe()
child = ForkedProcess("child", report, stdin=reader)
os.close(writer)
statuses = {"at_end_of_input": child.wait()}

reader, writer = os.pipe()
child = ForkedProcess("child", lambda: sys.stdin.read(), stdin=reader)
os.kill(child.pid, signal.SIGTERM)  # at once, before the child may have reset the handler
statuses["terminated"] = child.wait()
statuses["refused"] = ForkedProcess("child", lambda: sys.exit("No.")).wait()
is_null = lambda: os.path.samestat(os.fstat(lock.fileno()), os.stat(os.devnull))  # its number stays taken
statuses["with_the_lock"] = ForkedProcess("child", lambda: sys.exit(not is_null())).wait()
print(json.dumps(statuses))
"""


def test_a_child_starts_as_a_new_program_would(tmp_path):
    command = [sys.executable, "-c", _SCRIPT, tmp_path / "lock"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=120, check=True)
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        {"leads_its_session": True},
        {"at_end_of_input": 0, "terminated": -15, "refused": 1, "with_the_lock": 0},
    ]
    assert done.stderr == "No.\n"

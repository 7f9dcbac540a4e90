"""What goes wrong with one machine. Afterwards the next job runs, and nothing is left behind."""

import contextlib
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from tests.faults import disk, invariants, leftovers, record, victims
from tests.support import database_template
from tests.support.fleet import Fleet
from tests.support.system import CHECKOUT, LOADLINE, PATIENCE_S, System
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

WAIT = {"Prefer": "wait=110"}
PAGE = {"html": "<p>Hello"}
AS_PID_1 = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")


def assert_empties(find):
    deadline = time.monotonic() + 60
    while (left := list(find())) and time.monotonic() < deadline:
        time.sleep(0.5)
    assert left == []


def assert_works_and_is_clean(system):
    assert system.api.post("screenshot", json=PAGE).status_code == 200
    assert_empties(lambda: invariants.broken(record.read(system, [], []), at_rest=True).items())
    assert_empties(lambda: [*leftovers.of_closed_groups(system), *leftovers.on_machine(system, system.launcher)])


def serving_group(system):
    query = "SELECT id, processes FROM fleet_group WHERE state = 'active' AND heartbeat_at > now() - interval '3 s'"
    group, recorded = until(lambda: system.sql(query), PATIENCE_S)[-1]
    return group, leftovers.refs(recorded)


@pytest.fixture(scope="module", autouse=True)
def stalling(chromium_path):
    """Started before the other tests and judged after them, since a launch is given 45 s."""
    system = System(up=False)
    stalled, wrapper = system.root / "stalled", system.root / "browser"
    stalled.touch()
    stalled.chmod(0o666)
    wrapper.write_text(
        f"""#!/bin/sh
        if [ "$1" != --version ] && [ ! -s {stalled} ]; then echo $$ > {stalled}; kill -STOP $$; fi
        exec {shlex.quote(str(chromium_path))} "$@"
        """
    )
    wrapper.chmod(0o755)
    system.env["LOADLINE_BROWSER"] = str(wrapper)
    with system:
        database_template.copy_to(system.database)
        system.launcher = system.spawn("up", "--port", system.port)
        yield system, ProcessRef.of(int(until(stalled.read_text, PATIENCE_S)))


@pytest.fixture(scope="module")
def system():
    with contextlib.ExitStack() as stack:
        data = "data"
        with contextlib.suppress(disk.CannotMount):
            data = stack.enter_context(disk.small_disk()) / "data"
        yield stack.enter_context(System(data=data))


def test_a_browser_whose_contexts_fail_to_open_is_replaced(system):
    """With its zygote frozen, a browser answers every heartbeat and can start no page."""
    group, (*_, browser) = serving_group(system)
    for zygote in victims.helpers(browser, "zygote"):
        zygote.send_signal(signal.SIGSTOP)
    unforeseen = {"viewport": {"width": 333, "height": 333}}  # no context was made ahead for it
    job = system.api.post("jobs", json={**PAGE, **unforeseen, "timeout_s": 8}, headers=WAIT).json()
    first, second = job["attempts"]
    assert (job["state"], first["error_kind"], first["group"]) == ("succeeded", "infrastructure", group)
    assert second["group"] != group
    ((backed_off,),) = system.sql(
        "SELECT max(started_at) - min(finished_at) FROM jobs_attempt WHERE job_id = %s", [job["id"]]
    )
    assert backed_off.total_seconds() >= 0.2
    assert_works_and_is_clean(system)


def test_a_cluster_whose_agent_dies_before_recording_it_does_not_run_on(system):
    agent = (
        "import django, os; django.setup(); from apps.runner.djangoq.cluster import Cluster;"
        "print(*Cluster('unrecorded', 1).members()[0], flush=True); os._exit(1)"
    )
    env = system.env | {"DJANGO_SETTINGS_MODULE": "controlplane.settings"}
    with subprocess.Popen([sys.executable, "-c", agent], env=env, cwd=CHECKOUT, stdout=subprocess.PIPE) as dying:
        pid, started = dying.stdout.readline().split()
    assert processes.wait_for_exit([ProcessRef(int(pid), float(started))], 30)


def test_a_full_disk_stops_admission_until_there_is_room_again(system):
    """The database and the artifacts are on it too."""
    if not system.data.parent.is_mount():
        pytest.skip("A full disk needs a tmpfs, and this user cannot mount one.")
    with disk.filled(system.data.parent):
        until(lambda: "short of disk" in system.api.get(f"{system.url}/readyz").text, 60)
        refusal = system.api.post("jobs", json=PAGE)
        assert (refusal.status_code, "short of disk" in refusal.text) == (503, True)
        assert int(refusal.headers["Retry-After"]) > 0
    until(lambda: system.api.get(f"{system.url}/readyz").is_success, 60)
    assert_works_and_is_clean(system)


def test_killed_five_times_it_leaves_nothing_and_loses_no_job(system, site):
    system.cli("allow", site.address)
    for number in range(5):
        release, path = threading.Event(), f"/{number}"
        url = site.add(path, lambda _, release=release: "Done" if release.wait(200) else None)
        job = system.api.post("jobs", json={"url": url, "timeout_s": 100}).json()["id"]
        until(lambda path=path: site.visits_to(path), 60)
        system.kill(everything=number != 2)
        release.set()
        system.start()
        assert system.api.get(f"jobs/{job}", headers=WAIT).json()["state"] == "succeeded"
    assert_works_and_is_clean(system)


@contextlib.contextmanager
def in_a_container(command):
    """Yield the system that serves the API, and the container's PID 1."""
    if (tried := subprocess.run([*AS_PID_1, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"This user cannot make a PID namespace: {tried.stderr.strip()}")
    with contextlib.ExitStack() as stack:
        if command == "up":
            front = container = stack.enter_context(System(command=(*AS_PID_1, *LOADLINE)))
            outside = container.launcher
        else:
            front = stack.enter_context(Fleet()).front
            env = {name: value for name, value in front.env.items() if name not in ("LOADLINE_DATA", "TMPDIR")}
            container = stack.enter_context(System(env=env, command=(*AS_PID_1, *LOADLINE), up=False))
            outside = container.start_worker("contained")
        (first,) = until(psutil.Process(outside.pid).children)
        yield front, first
        first.terminate()
        assert outside.wait(PATIENCE_S) == 0


def pids_of(process):
    """Return the process's PID in each of its namespaces, from ours inwards."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return [int(pid) for pid in re.search("NSpid:(.+)", status)[1].split()]
    return []


def kill_and_wait(system, first, role):
    """Kill the process with this role in a group that has a driver, wait for the clean-up, and return its folder."""
    serving_group(system)
    response = system.api.post("jobs", json={**PAGE, "wait_for": "p", "output": "content"}, headers=WAIT)
    group = response.raise_for_status().json()["attempts"][-1]["group"]

    def pids():
        return system.api.get(f"groups/{group}").json()["pids"]

    until(lambda: "driver" in pids())
    inner, pid = len(pids_of(first)) - 1, pids()[role]
    (victim,) = (child for child in first.children(recursive=True) if pids_of(child)[inner : inner + 1] == [pid])
    victim.kill()
    if role == "driver":
        until(lambda: "driver" not in pids())
    query = "SELECT folder FROM fleet_group WHERE id = %s AND state = %s"
    return Path(until(lambda: system.sql(query, [group, "active" if role == "driver" else "closed"]), 60)[0][0])


@pytest.mark.parametrize("command", ["up", "worker"])
def test_as_pid_1_it_collects_every_orphan(command):
    with in_a_container(command) as (front, first):
        folders = [kill_and_wait(front, first, role) for role in ("worker", "browser")]
        kill_and_wait(front, first, "driver")
        assert front.api.post("screenshot", json=PAGE).status_code == 200

        def zombies():
            with contextlib.suppress(psutil.NoSuchProcess):
                return [child for child in first.children(recursive=True) if child.status() == psutil.STATUS_ZOMBIE]
            return ["a process ended during the count"]

        assert_empties(zombies)
        assert [folder for folder in folders if folder.exists()] == []


def test_a_browser_that_stalls_on_its_first_launch_is_rolled_back_and_tried_again(stalling):
    system, stalled = stalling
    until(lambda: "Ctrl-C stops" in system.output_of(system.launcher) or system.launcher.poll() is not None, PATIENCE_S)
    first, second = system.sql("SELECT reason, detail, created_at, closed_at FROM fleet_group ORDER BY id")
    assert (first[0], "did not start within" in first[1]) == ("launch_failed", True)
    assert (second[2] - first[3]).total_seconds() >= 0.5
    assert processes.wait_for_exit([stalled], 10)
    assert_works_and_is_clean(system)

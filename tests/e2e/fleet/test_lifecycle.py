"""How groups are retired and replaced, and how hosts recover, with real browsers."""

import contextlib
import shlex
import shutil
import signal
import threading
from pathlib import Path

import httpx
import psutil
import pytest

from apps.core.system import processes
from tests.support import database_template
from tests.support.system import System
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

WAIT = {"Prefer": "wait=110"}
PAGE = {"html": "<p>Hello"}


@pytest.fixture(scope="module")
def system():
    with System() as running:
        yield running


def groups(system, **filters):
    return system.api.get("groups", params={"limit": 500, **filters}).json()["results"][::-1]


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("MAX_JOBS", "5", "job_count"),
        ("MAX_AGE_S", "5", "age"),
        ("MAX_RESIDUAL_MB", "10", "residual_memory"),
    ],
)
def test_a_group_retires_between_jobs_with_its_successor_warm(setting, value, reason):
    with System(env={f"LOADLINE_GROUP_{setting}": value}) as system:

        def retired_under_load():
            assert system.api.post("screenshot", json=PAGE).status_code == 200
            return groups(system, state="closed")

        old = until(retired_under_load, 120)[0]
        successor = next(group for group in groups(system) if group["id"] > old["id"])
        (drained,) = system.api.get("events", params={"kind": "group.draining", "subject": old["id"]}).json()["results"]
        assert (old["reason"], successor["ready_at"] < drained["at"]) == (reason, True)
        assert system.sql("SELECT count(*) FROM jobs_attempt WHERE error_code <> ''") == [(0,)]


def test_a_frozen_browser_is_replaced_and_its_slots_return_only_once_it_is_dead(system, site):
    release = threading.Event()
    url = site.add("/held", lambda visit: release.wait(200) and "Done")
    system.cli("allow", site.address)
    jobs = [system.api.post("jobs", json={"url": url, "timeout_s": 100}).json()["id"] for _ in range(2)]
    until(lambda: len(site.visits_to("/held")) == 2, 60)
    until(lambda: {lease["context"] for lease in system.api.get("leases?live=true").json()["results"]} == {"active"})
    (frozen,) = groups(system, state="active")
    browser = psutil.Process(frozen["pids"]["browser"])
    browser.send_signal(signal.SIGSTOP)
    release.set()

    def slots_returned():
        held = [
            lease for lease in system.api.get("leases?live=true").json()["results"] if lease["group"] == frozen["id"]
        ]
        assert len(held) == 2 or not browser.is_running() or browser.status() == psutil.STATUS_ZOMBIE
        return not held

    until(slots_returned, 100)
    assert [system.api.get(f"jobs/{job}", headers=WAIT).json()["state"] for job in jobs] == ["succeeded"] * 2


def test_a_browser_that_fails_its_first_launches_is_tried_again_with_back_off(chromium_path):
    system = System(up=False)
    launches, wrapper = system.tmp / "launches", system.root / "browser"
    launches.touch()
    launches.chmod(0o666)
    wrapper.write_text(
        f"""#!/bin/sh
        if [ "$1" != --version ] && [ "$({shutil.which("wc")} -l < {launches})" -lt 2 ]; then
            echo >> {launches}; echo "out of order" >&2; exit 1
        fi
        exec {shlex.quote(str(chromium_path))} "$@"
        """
    )
    wrapper.chmod(0o755)
    system.env["LOADLINE_BROWSER"] = str(wrapper)
    with system:
        system.start()
        first, second, third = groups(system)
        assert [(group["reason"], "out of order" in group["detail"]) for group in (first, second)] == [
            ("launch_failed", True)
        ] * 2
        assert third["state"] == "active"
        ((gap,),) = system.sql("SELECT (SELECT max(created_at) FROM fleet_group) - max(closed_at) FROM fleet_group")
        assert gap.total_seconds() >= 1
        launches.unlink()


def test_below_the_emergency_threshold_nothing_starts_and_the_host_keeps_answering(system):
    system.sql("UPDATE fleet_host SET emergency_memory = 0.9999")
    until(lambda: system.api.get("hosts/local").json()["shortage"] == "memory")
    job = system.api.post("jobs", json=PAGE, headers={"Prefer": "wait=2"}).json()
    assert (job["state"], job["waiting_for"]) == ("queued", "host")
    assert "short of memory" in system.api.get(f"{system.url}/readyz").json()["detail"]

    system.sql("UPDATE fleet_host SET emergency_memory = 0.01")
    assert system.api.get(f"jobs/{job['id']}", headers=WAIT).json()["state"] == "succeeded"
    kinds = [event["kind"] for event in system.api.get("events?kind=host.starts_").json()["results"]]
    assert kinds == ["host.starts_resumed", "host.starts_stopped"]


def answers(system, probe):
    with contextlib.suppress(httpx.TransportError):
        return system.api.get(f"{system.url}/{probe}").is_success
    return False


def test_web_tells_the_truth_about_a_dead_last_host_which_cleans_up_when_it_is_back(site):
    url = site.add("/held", lambda visit: site.closing.wait(200) and "Done")
    with System(up=False) as system:
        database_template.copy_to(system.database)
        system.cli("allow", site.address)
        system.spawn("web", "--bind", f"127.0.0.1:{system.port}")
        until(lambda: answers(system, "healthz"), 90)  # so the database is not the worker's child
        worker = system.start_worker("only")
        until(lambda: answers(system, "readyz"), 90)
        acting = {"url": url, "steps": [{"do": "click", "selector": "a"}], "timeout_s": 100}
        running = system.api.post("jobs", json=acting).json()["id"]
        until(lambda: site.visits, 60)
        ((folder,),) = system.sql("SELECT folder FROM fleet_group")
        # Stopped first, so that none of them sees another die and tidies up.
        doomed = processes.get_process_tree([processes.ProcessRef.of(worker.pid)])
        for process in filter(None, map(processes.ProcessRef.find, doomed)):
            process.suspend()
        processes.kill(doomed)
        queued = system.api.post("jobs", json=PAGE | {"start_within_s": 1}).json()["id"]

        paths = ("hosts/only", f"jobs/{running}", f"jobs/{queued}")
        until(lambda: [system.api.get(path).json()["state"] for path in paths] == ["lost", "failed", "expired"], 60)
        until(lambda: system.api.post("hosts/only/retire") and not groups(system, state="active"))
        assert Path(folder).exists()

        system.start_worker("only")
        until(lambda: "until it is resumed" in system.api.get("hosts/only").json()["note"], 60)
        assert not Path(folder).exists()
        system.api.post("hosts/only/resume").raise_for_status()
        assert system.api.post("screenshot", json=PAGE).status_code == 200

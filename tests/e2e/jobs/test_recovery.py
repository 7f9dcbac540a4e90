"""A job outlives the processes that run it."""

import signal
import threading
from pathlib import Path

import psutil
import pytest

from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from tests.support.servers.sites import Site
from tests.support.system import System
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

WAIT = {"Prefer": "wait=110"}
WITH_STEPS = {"steps": [{"do": "extract", "selector": "h1", "as": "heading"}]}


@pytest.fixture(scope="module")
def site():
    with Site() as running:
        yield running


@pytest.fixture(scope="module")
def system(site):
    with System() as running:
        running.cli("allow", site.address)
        yield running


class Caught:
    """A job that is caught in the middle of its first attempt."""

    def __init__(self, system, site, name, **fields):
        self.api, self.release = system.api, threading.Event()
        url = site.add(f"/{name}", lambda visit: self.release.wait(200) and "<h1>Done</h1>")
        self.id = self.api.post("jobs", json={"url": url, "timeout_s": 100, **fields}).json()["id"]
        until(lambda: site.visits_to(f"/{name}"), 60)
        self.group = self.api.get(f"jobs/{self.id}").json()["attempts"][0]["group"]
        if "steps" in fields:  # the worker records its driver with its next heartbeat
            until(lambda: "driver" in self.read_group()["pids"])
        self.pids = self.read_group()["pids"]
        self.processes = processes.get_process_tree([ProcessRef.of(self.pids["worker"])])
        ((self.folder,),) = system.sql("SELECT folder FROM fleet_group WHERE id = %s", [self.group])

    def read_group(self):
        return self.api.get(f"groups/{self.group}").json()

    def ended(self):
        self.release.set()
        return self.api.get(f"jobs/{self.id}", headers=WAIT).json()

    def assert_its_group_is_gone(self):
        until(lambda: self.read_group()["state"] == "closed", 60)
        assert processes.wait_for_exit(self.processes, 10)
        assert not Path(self.folder).exists()
        assert self.api.get("leases?live=true").json()["results"] == []


@pytest.mark.parametrize(
    ("victim", "number"),
    [
        ("browser", signal.SIGKILL),
        ("worker", signal.SIGKILL),
        ("worker", signal.SIGSTOP),
    ],
)
def test_a_job_runs_again_in_a_new_group_when_its_own_is_lost(system, site, victim, number):
    job = Caught(system, site, f"{victim}-{number}")
    psutil.Process(job.pids[victim]).send_signal(number)
    ended = job.ended()
    first, second = ended["attempts"]
    assert (ended["state"], first["error_kind"]) == ("succeeded", "infrastructure")
    assert second["group"] != first["group"]
    job.assert_its_group_is_gone()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_driver_costs_only_the_job_that_uses_it_an_attempt(system, site, number):
    with_steps = Caught(system, site, f"steps-{number}", **WITH_STEPS)
    direct = Caught(system, site, f"direct-{number}", output="screenshot")
    assert direct.group == with_steps.group
    driver = ProcessRef.of(with_steps.pids["driver"])

    driver.kill(number)
    until(lambda: len(site.visits_to(f"/steps-{number}")) == 2, 60)

    beside, retried = direct.ended(), with_steps.ended()
    assert (beside["state"], len(beside["attempts"])) == ("succeeded", 1)
    first, _ = retried["attempts"]
    assert (first["error_kind"], first["error_code"]) == ("infrastructure", "browser_lost")
    assert (retried["state"], retried["result"]) == ("succeeded", {"heading": "Done"})
    assert driver.status() is None
    until(lambda: direct.read_group()["pids"].get("driver") != driver.pid)
    group = direct.read_group()
    assert (group["state"], group["pids"]["browser"]) == ("active", direct.pids["browser"])


def test_a_killed_workers_frozen_driver_is_killed_with_its_group(system, site):
    job = Caught(system, site, "orphan", **WITH_STEPS)
    driver = ProcessRef.of(job.pids["driver"])
    driver.kill(signal.SIGSTOP)
    until(lambda: driver.status() == psutil.STATUS_STOPPED)
    psutil.Process(job.pids["worker"]).kill()
    assert job.ended()["state"] == "succeeded"
    job.assert_its_group_is_gone()
    assert driver.status() is None


def test_a_job_that_may_have_acted_is_not_repeated(system, site):
    job = Caught(system, site, "acting", steps=[{"do": "click", "selector": "h1"}])
    psutil.Process(job.pids["worker"]).kill()
    ended = job.ended()
    assert (ended["error"]["code"], len(ended["attempts"])) == ("outcome_unknown", 1)
    job.assert_its_group_is_gone()


def test_a_running_job_survives_a_restart_of_the_database(system, site):
    job = Caught(system, site, "database")
    before = system.part("postgres")
    before.send_signal(signal.SIGINT)
    until(lambda: system.part("postgres") not in (None, before) and system.api.get("hosts").is_success, 60)
    assert job.ended()["state"] == "succeeded"


def test_a_dead_cluster_is_replaced_without_costing_a_group_its_job(system, site):
    job = Caught(system, site, "cluster")
    (cluster,) = system.part("worker").children()
    cluster.kill()
    until(lambda: [child for child in system.part("worker").children() if child != cluster])
    ended = job.ended()
    assert (ended["state"], len(ended["attempts"])) == ("succeeded", 1)

    psutil.Process(job.pids["browser"]).kill()
    assert system.api.post("screenshot", json={"html": "<p>Next"}).status_code == 200
    job.assert_its_group_is_gone()


def test_a_new_agent_lets_running_jobs_finish_and_sweeps_the_rest_of_what_a_killed_one_left(system, site):
    job = Caught(system, site, "agent")
    left = processes.get_process_tree([ProcessRef.of(system.part("worker").pid)])
    system.part("worker").kill()
    until(lambda: system.api.get(f"groups/{job.group}").json()["state"] == "draining", 60)
    assert system.api.post("screenshot", json={"html": "<p>Beside it"}).status_code == 200
    ended = job.ended()
    assert (ended["state"], len(ended["attempts"])) == ("succeeded", 1)
    job.assert_its_group_is_gone()
    assert processes.wait_for_exit(left, 60)


def test_a_name_belongs_to_one_running_host(system):
    second = system.cli("worker", "--host", "local", check=False)
    assert (second.returncode, "running already" in second.stderr) == (1, True)
    assert system.api.post("screenshot", json={"html": "<p>Still here"}).status_code == 200

"""Staged backlogs and a spike, on one running system that takes its readings at the usual pace."""

import json

import pytest

from tests.support.machine import memory_pressure
from tests.support.servers.sites import Site
from tests.support.system import PATIENCE_S
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

POLICY = """
routes:
  - {name: default, allow_private: ["%(site)s"]}
  - {name: narrow, region: local, allow_private: ["%(site)s"], max_jobs: 1}
classes:
  - {name: identity, timeout_s: 200}
  - {name: route, timeout_s: 200, route: narrow}
  - {name: cpu, timeout_s: 200}
  - {name: site, timeout_s: 200}
identities:
  - {name: shop-1, class: identity}
"""
SPINNING = "<script>for (const end = Date.now() + 3000; Date.now() < end; );</script>"


@pytest.fixture(scope="module")
def site():
    with Site() as running:
        running.add("/", "<p>At once")
        running.add("/slow", lambda visit: None if running.closing.wait(15) else "<p>At last")
        yield running


@pytest.fixture(scope="module")
def running(site):
    with memory_pressure.small_system({}) as (system, cgroup):
        system.cli("apply", "-", input=POLICY % {"site": site.address})
        yield system, cgroup


def test_a_5_s_spike_of_memory_stops_starts_meanwhile_and_raises_nothing(running):
    system, cgroup = running
    with memory_pressure.pressure_in(cgroup, seconds=5) as spike:
        assert spike.wait(PATIENCE_S) == 0
    [(resumed_at,)] = until(lambda: system.sql("SELECT at FROM core_event WHERE kind = 'host.starts_resumed'"))
    until(lambda: system.sql("SELECT 1 FROM incidents_watch WHERE read_at > %s", [resumed_at]))
    status = system.api.get("status").json()
    assert (status["health"], system.sql("SELECT 1 FROM incidents_alert UNION SELECT 1 FROM incidents_incident")) == (
        "healthy",
        [],
    )


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("identity", "identity shop-1; more hosts would not help."),
        ("route", "route narrow; more hosts would not help."),
        ("cpu", "CPU; more hosts would help."),
        ("site", "a slow site; more hosts would not help."),
    ],
)
def test_a_staged_backlog_gets_its_diagnosis(running, site, cause, words):
    system, _ = running
    lingering = {
        "url": site.url(),
        "steps": [{"do": "evaluate", "script": "new Promise(done => setTimeout(done, 2000))"}],
    }
    job = {
        "identity": lingering | {"identity": "shop-1"},
        "route": lingering,
        "cpu": {"html": SPINNING},
        "site": {"url": site.url("/slow")},
    }[cause]
    [(limit,)] = system.sql("SELECT provisional_limit FROM fleet_host")
    response = system.api.post("jobs/batch", json=[job | {"class": cause, "output": "content"}] * 12 * limit).json()
    assert {result["status"] for result in response["results"]} == {202}
    own = f"FROM jobs_job WHERE workload_class_id = (SELECT id FROM policies_workloadclass WHERE name = '{cause}')"
    try:
        enough = 1 if cause in ("identity", "route") else limit
        until(lambda: system.sql(f"SELECT count(*) {own} AND state = 'succeeded'")[0][0] >= enough, PATIENCE_S)
        until(lambda: cause != "cpu" or system.sql("SELECT 1 FROM fleet_host WHERE cpu_busy > 0.9"), PATIENCE_S)
        why = json.loads(system.cli("why", cause, "--json").stdout)
        print(why)
        assert (why["cause"], why["headline"].partition("% of the wait is for ")[2]) == (cause, words)
    finally:
        system.sql(f"UPDATE jobs_job SET start_by = now() WHERE id IN (SELECT id {own} AND state = 'queued')")
        system.sql("UPDATE jobs_job SET cancel_requested_at = now() WHERE state = 'running'")
        until(lambda: not system.sql(f"SELECT 1 {own} AND finished_at IS NULL"), PATIENCE_S)

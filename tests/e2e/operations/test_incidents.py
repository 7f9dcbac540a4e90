"""Real incidents on one running system, which takes its readings ten times as often as usual."""

import json
import shlex

import pytest

from tests.e2e.support import held_page
from tests.support.machine import memory_pressure
from tests.support.servers.sites import Site
from tests.support.system import PATIENCE_S
from tests.support.waiting import until

PRIVATE = "hunter2"
POLICY = """
routes:
  - {name: default, allow_private: ["%(site)s"]}
classes:
  - {name: reports, timeout_s: 200, representative: {url: "http://%(site)s/rehearsed", output: content}}
"""
# The browser's own process keeps a page's Blobs, so they are in no renderer.
LEAKING = """<script>
const kept = [], piece = new Uint8Array(5e6).fill(1);
setInterval(() => kept.length < 200 && kept.push(new Blob([piece])), 200);
</script>"""


@pytest.fixture(scope="module")
def site():
    with Site() as running:
        yield running


@pytest.fixture(scope="module")
def running(site):
    env = {"LOADLINE_READING_PERIOD_S": "0.5", "LOADLINE_LOG_LEVEL": "info", "LOADLINE_GROUP_MAX_RESIDUAL_MB": "4096"}
    with memory_pressure.small_system(env) as (system, cgroup):
        system.cli("apply", "-", input=POLICY % {"site": site.address})
        system.sql("UPDATE fleet_host SET provisional_limit = 4")
        yield system, cgroup
        assert '"traceback"' not in system.output


def submit(system, **job):
    return system.api.post("jobs", json={"class": "reports", "output": "content", **job})


def wait_for(system, query):
    return until(lambda: system.sql(query), PATIENCE_S)[0]


def test_memory_pressure_is_walked_from_its_opening_to_the_authorised_return(running, site):
    system, cgroup = running

    def story_once(state):
        wait_for(system, f"SELECT 1 FROM incidents_incident WHERE id = {number} AND state = '{state}'")
        return system.api.get(f"incidents/{number}").json()

    def authorise():
        return system.api.post(f"incidents/{number}/authorise", json={}).json()

    url, release = held_page(site, "/running", f"<p>{PRIVATE}")
    _, let_rehearse = held_page(site, "/rehearsed", f"<p>{PRIVATE}")
    job = submit(system, url=f"{url}?token={PRIVATE}").json()["id"]
    until(lambda: site.visits_to("/running"), PATIENCE_S)
    [(group,)] = system.sql("SELECT group_id FROM jobs_lease WHERE ended_at IS NULL")

    with memory_pressure.pressure_in(cgroup):
        (number,) = wait_for(system, "SELECT id FROM incidents_incident WHERE cause = 'memory'")
        story = story_once("containing")
        assert (story["restraint"], "reports" in story["classes"]) == ("stopped", True)
        refusal = submit(system, url=url)
        assert (refusal.status_code, f"Incident {number} has stopped" in refusal.text) == (503, True)
        assert authorise()["code"] == "recovery_not_shown"
        assert system.api.get(f"groups/{group}").json()["state"] == "draining"
        release.set()
        assert system.api.get(f"jobs/{job}", headers={"Prefer": "wait=110"}).json()["state"] == "succeeded"
        wait_for(system, "SELECT 1 FROM core_event WHERE kind = 'response.host_kept'")
        assert system.sql("SELECT reason FROM fleet_group WHERE id = %s AND state = 'closed'", [group]) == [
            ("incident",)
        ]

    assert story_once("recovering")["restraint"] == "reduced"
    until(lambda: len(site.visits_to("/rehearsed")) >= 2, PATIENCE_S)
    until(lambda: story_once("recovering")["checks"][0]["is_met"], PATIENCE_S)
    assert "is being tried" in authorise()["detail"]
    assert len(site.visits_to("/rehearsed")) == 2
    let_rehearse.set()
    assert story_once("verified")["restraint"] == "reduced"
    system.cli("incident", "authorise", number, "--comment", "The ballast has gone.")

    url, release = held_page(site, "/after", f"<p>{PRIVATE}")
    jobs = [submit(system, url=url).json()["id"] for _ in range(4)]
    until(lambda: len(site.visits_to("/after")) == 4, PATIENCE_S)
    release.set()
    for job_id in jobs:
        assert system.api.get(f"jobs/{job_id}", headers={"Prefer": "wait=110"}).json()["state"] == "succeeded"

    exported = rest = system.api.get(f"incidents/{number}/export.md").text
    print(exported)
    for words in (
        f"# Incident {number}: Short of memory",
        *("| Authorised by | admin |", "| Release |", "| OS image |", f"| Groups | {group}"),
        *("Opened.", f"Group {group}: draining", "takes no new jobs", "stays in rotation", "at half its limit"),
        *("The representative job of reports", "Verified.", "admin authorised the normal limit. The ballast"),
        "| reports | after | its representative job | 6 attempts, 6 succeeded",
    ):
        assert words in rest, words
        rest = rest.partition(words)[2]
    assert PRIVATE not in exported + system.output
    [line] = (json.loads(text[text.index("{") :]) for text in system.output.splitlines() if f'"job": "{job}"' in text)
    assert (line["group"], line["host"], line["context"] > 0) == (group, story["host"], True)


@pytest.mark.acceptance
def test_a_slow_leak_is_raised_and_its_command_ends_it(running):
    system, _ = running
    job = submit(system, html=LEAKING, wait_for="#never").json()["id"]
    (group,) = wait_for(system, f"SELECT group_id FROM jobs_lease WHERE job_id = '{job}'")
    alert_rows = f"FROM incidents_alert WHERE kind = 'residual_memory' AND group_id = {group}"
    (command,) = wait_for(system, f"SELECT command {alert_rows}")
    assert command == f"loadline drain --group {group}"
    system.api.post(f"jobs/{job}/cancel")
    system.cli(*shlex.split(command)[1:])
    wait_for(system, f"SELECT 1 {alert_rows} AND state = 'cleared'")
    assert system.api.post("screenshot", json={"html": "<p>Well again"}).status_code == 200

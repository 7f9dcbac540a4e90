"""Operators' controls, retries and recurring jobs on two hosts with real browsers."""

import json

import pytest

from tests.e2e.support import held_page, submit, succeeded
from tests.support.servers.sites import Reply, Site
from tests.support.system import PATIENCE_S, System
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

WAIT = {"Prefer": "wait=110"}
POLICY = """
routes:
  - {name: default, allow_private: ["%s"]}
classes:
  - {name: default, timeout_s: 100}
  - {name: other, timeout_s: 100}
"""


@pytest.fixture(scope="module")
def site():
    with Site() as running:
        running.add("/", "<p>Here")
        yield running


@pytest.fixture(scope="module")
def fleet(site):
    with System() as running:
        running.cli("apply", "-", input=POLICY % site.address)
        running.start_worker("second")
        until(lambda: len(running.api.get("hosts?state=ready").json()["results"]) == 2, PATIENCE_S)
        yield running


@pytest.fixture
def system(fleet):
    yield fleet
    for target in ("classes/default", f"hosts/{first_host(fleet)}", "hosts/second"):
        post(fleet, f"{target}/resume")


def first_host(system):
    return next(host["name"] for host in system.api.get("hosts").json()["results"] if host["name"] != "second")


def post(system, path, body=None):
    response = system.api.post(path, json=body)
    assert response.is_success, response.text
    return response.json()


def read(system, job_id):
    return system.api.get(f"jobs/{job_id}").json()


def last_attempt(system, job_id):
    return succeeded(system, job_id)[-1]


def open_groups(system, host):
    groups = system.api.get("groups", params={"host": host}).json()["results"]
    return {group["id"] for group in groups if group["state"] != "closed"}


def held(system, site, path):
    """Submit a job that waits at the site until an event is set. Return its id and the event."""
    url, go = held_page(site, path)
    job_id = submit(system, url)
    until(lambda: site.visits_to(path), PATIENCE_S)
    return job_id, go


def test_a_paused_class_keeps_its_queue_and_a_drain_runs_it_out(system, site):
    running, go = held(system, site, "/held-class")
    for host in (first_host(system), "second"):
        post(system, f"hosts/{host}/pause")
    queued = submit(system, site.add("/waits", "<p>Waited"))
    system.cli("pause", "--class", "default")
    post(system, "hosts/second/resume")

    refused = system.api.post("jobs", json={"url": site.url()})
    assert (refused.status_code, refused.json()["code"]) == (503, "admission_paused")
    succeeded(system, submit(system, site.url(), **{"class": "other"}))  # younger, so the scheduler has passed it over
    assert (read(system, queued)["waiting_for"], site.visits_to("/waits")) == ("pause", [])

    drain = system.spawn("drain", "--class", "default", "--wait")
    succeeded(system, queued)
    assert drain.poll() is None
    go.set()
    assert drain.wait(PATIENCE_S) == 0
    assert read(system, running)["state"] == "succeeded"


def test_a_paused_host_stays_warm_and_a_drained_one_closes_its_groups(system, site):
    first = first_host(system)
    until(lambda: open_groups(system, first))
    system.cli("pause", "--host", first)
    warm = open_groups(system, first)
    running, go = held(system, site, "/held-host")
    assert read(system, running)["attempts"][0]["host"] == "second"

    drain = system.spawn("drain", "--host", "second", "--wait")
    until(lambda: system.api.get("groups?host=second&state=draining").json()["results"], PATIENCE_S)
    waiting = submit(system, site.url())
    assert read(system, waiting)["waiting_for"] == "pause"
    go.set()
    assert drain.wait(PATIENCE_S) == 0
    assert (last_attempt(system, running)["number"], open_groups(system, "second")) == (1, set())
    assert open_groups(system, first) & warm

    system.cli("retire", "--host", first)
    until(lambda: not open_groups(system, first), PATIENCE_S)
    assert read(system, waiting)["state"] == "queued"
    assert json.loads(system.cli("resume", "--host", "second", "--json").stdout)["mode"] == "serving"
    assert last_attempt(system, waiting)["host"] == "second"


def test_another_group_serves_for_one_that_is_paused(system, site):
    post(system, f"hosts/{first_host(system)}/pause")
    group = last_attempt(system, submit(system, site.url()))["group"]
    system.cli("pause", "--group", group)
    assert last_attempt(system, submit(system, site.url()))["group"] != group
    assert system.api.get(f"groups/{group}").json()["state"] == "active"
    system.cli("drain", "--group", group, "--wait")
    assert system.api.get(f"groups/{group}").json()["state"] == "closed"


def test_a_failed_job_of_a_batch_succeeds_when_it_is_run_again(system, site):
    jobs = [{"url": url, "output": "content"} for url in (site.url(), site.add("/broken", Reply("down", 500)))]
    good, bad = (result["job"]["id"] for result in post(system, "jobs/batch", jobs)["results"])
    succeeded(system, good)
    assert system.api.get(f"jobs/{bad}", headers=WAIT).json()["error"]["code"] == "http_error"
    site.add("/broken", "<p>Mended")
    line = system.cli("retry", "--class", "default", "--since", "1h").stdout
    again = read(system, bad)["retried_as"]
    assert line == f"{bad} runs again as {again}\n"
    succeeded(system, again)


def test_a_recurring_job_fires_once_on_two_hosts(system, site):
    job = {"url": site.add("/recurring", "<p>Again"), "output": "content"}
    post(system, "recurring-jobs", {"name": "leap", "class": "default", "cron": "0 9 29 2 *", "job": job})
    for turn in (1, 2, 3):
        system.sql("UPDATE jobs_recurringjob SET next_at = now() - interval '9 years'")
        until(lambda: system.sql("SELECT next_at > now() FROM jobs_recurringjob")[0][0])
        [outcome] = system.api.get("recurring-jobs/leap/status").json()["last_outcomes"]
        succeeded(system, outcome["job"])
        fired = system.api.get("events?kind=recurring_job.fired").json()["results"]
        assert len(fired) == len(site.visits_to("/recurring")) == turn

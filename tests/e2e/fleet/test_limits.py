"""Limits, their actions and reservations on one running system, which is never restarted."""

import psutil
import pytest

from apps.core.system.processes import ProcessRef
from tests.e2e.support import approve, held_page, submit, succeeded, the_host
from tests.support.servers.sites import Site
from tests.support.system import PATIENCE_S, System
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

POLICY = """
routes:
  - {name: default, allow_private: ["%(site)s"]}
classes:
  - {name: default, timeout_s: 200, representative: {url: "http://%(site)s/rehearsed", output: content}}
  - {name: alone, timeout_s: 200, isolation: instance}
"""
MEASURE = """
from apps.capacity.measurement import services
request = services.MeasurementRequest(WorkloadClass.objects.get(name="default"))
services.start(User.objects.get(), request, confirmed=True)
"""
CANCEL = """
from apps.capacity.measurement import services
services.cancel(User.objects.get(), Measurement.objects.latest("pk"))
"""


@pytest.fixture(scope="module")
def site():
    with Site() as running:
        running.add("/", "<p>Here")
        yield running


@pytest.fixture(scope="module")
def system(site):
    # An incident would hold the host back after a limit's own action has ended, and comes after two readings.
    with System(env={"LOADLINE_READING_PERIOD_S": "600"}) as running:
        running.cli("apply", "-", input=POLICY % {"site": site.address})
        yield running


@pytest.fixture(autouse=True)
def provisional_again(system):
    yield
    system.sql("UPDATE fleet_limit SET ended_at = now()")


def only_attempt(system, job_id):
    [attempt] = succeeded(system, job_id)
    return attempt


def count(system, table, condition):
    return system.sql(f"SELECT count(*) FROM {table} WHERE {condition}")[0][0]


def test_a_higher_limit_is_used_at_once_and_costs_no_running_job(system, site):
    # The provisional limit of a small machine, since browsers of their own for a large one's would be too many.
    workers = the_host(system)["provisional_limit"] + 4
    system.sql("UPDATE fleet_host SET provisional_limit = 2")
    url, release = held_page(site, "/shared")
    jobs = [submit(system, url) for _ in range(7)]
    until(lambda: len(site.visits_to("/shared")) == 2, PATIENCE_S)
    approve(system, "default", 6, 2)
    until(lambda: len(site.visits_to("/shared")) == 6, PATIENCE_S)
    assert system.sql("SELECT count(*) FROM jobs_lease WHERE ended_at IS NULL GROUP BY group_id") == [(2,)] * 3
    assert system.api.get(f"jobs/{jobs[-1]}").json()["waiting_for"] == "slot"

    before = cluster_of(system)
    approve(system, "alone", workers + 1, 1)
    until(lambda: not before.find(), PATIENCE_S)
    release.set()
    for job in jobs:
        only_attempt(system, job)

    at_once = min(workers + 1, 9)
    url, release = held_page(site, "/alone")
    jobs = [submit(system, url, **{"class": "alone"}) for _ in range(at_once)]
    until(lambda: len(site.visits_to("/alone")) == at_once, PATIENCE_S)
    release.set()
    assert len({only_attempt(system, job)["group"] for job in jobs}) == at_once


def cluster_of(system):
    [(recorded,)] = system.sql("SELECT processes FROM fleet_host")
    return ProcessRef(*recorded[1])


def test_an_action_fires_from_the_agents_own_sample(system, site):
    url, release = held_page(site, "/running")
    running = submit(system, url)
    until(lambda: site.visits_to("/running"), PATIENCE_S)
    approve(system, "default", 2, 2, threshold=1, action="drain")  # no host has all of its memory available
    until(lambda: the_host(system)["mode"] == "draining")
    [(event,)] = system.sql("SELECT data FROM core_event WHERE kind = 'host.margin_lost'")
    assert (event["action"], 0 < event["memory_share"] < 1) == ("drain", True)
    release.set()
    only_attempt(system, running)
    until(lambda: not count(system, "fleet_group", "state <> 'closed'"), PATIENCE_S)
    system.sql("UPDATE fleet_limit SET ended_at = now()")
    assert system.api.post(f"hosts/{the_host(system)['name']}/resume").json()["mode"] == "serving"
    only_attempt(system, submit(system, site.url()))


def trial_processes(system):
    running = (process for ref in system.processes() if (process := ref.find()))
    return [process for process in running if _queue_of(process).startswith("trials:")]


def _queue_of(process):
    try:
        return process.environ().get("_LOADLINE_QUEUE", "")
    except psutil.Error:
        return ""


def cancel(system):
    system.cli("shell", "-c", CANCEL)


def kill_task(system):
    for process in trial_processes(system):
        process.kill()


@pytest.mark.parametrize(("end", "state"), [(cancel, "cancelled"), (kill_task, "inconclusive")])
def test_a_measurement_gives_its_host_back_however_it_ends(system, site, end, state):
    held_page(site, "/rehearsed")
    seen = len(site.visits_to("/rehearsed"))
    system.cli("shell", "-c", MEASURE)
    until(lambda: len(site.visits_to("/rehearsed")) > seen, PATIENCE_S)
    refused = system.api.post("jobs", json={"url": site.url()})
    assert (refused.status_code, int(refused.headers["Retry-After"]) > 60) == (503, True)
    assert trial_processes(system)

    end(system)
    until(lambda: system.sql("SELECT state FROM capacity_measurement ORDER BY id")[-1] == (state,), PATIENCE_S)
    only_attempt(system, submit(system, site.url()))
    until(lambda: not count(system, "fleet_group", "reservation_id IS NOT NULL AND state <> 'closed'"), PATIENCE_S)
    until(lambda: not trial_processes(system))
    assert count(system, "jobs_job", "finished_at IS NULL") == count(system, "jobs_lease", "released_at IS NULL") == 0

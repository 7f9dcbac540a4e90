"""A running system whose worker runs out of descriptors or processes, or has run a very large job."""

import hashlib
import os

import psutil
import pytest

from benchmarks.large_jobs import noise_page
from tests.e2e.support import the_host
from tests.support.machine import cgroups
from tests.support.machine.rlimits import leave_descriptors
from tests.support.servers.sites import Reply
from tests.support.system import LOADLINE, PATIENCE_S, System
from tests.support.waiting import until

pytestmark = [pytest.mark.acceptance, pytest.mark.skipif(not psutil.LINUX, reason="The limits are those of Linux")]

MB = 2**20


@pytest.fixture(scope="module")
def system():
    with System() as running:
        yield running


def finished(system, job_id):
    def job():
        current = system.api.get(f"jobs/{job_id}", headers={"Prefer": "wait=30"}).json()
        return current["finished_at"] and current

    return until(job, PATIENCE_S)


def run_job(system, **request):
    response = system.api.post("jobs", json=request)
    assert response.is_success, response.text
    return finished(system, response.json()["id"])


def process_of(system, role):
    """The process with this role in the group that holds the latest lease."""
    ((group,),) = system.sql("SELECT group_id FROM jobs_lease ORDER BY id DESC LIMIT 1")
    return psutil.Process(until(lambda: system.api.get(f"groups/{group}").json()["pids"].get(role)))


def attempt_errors(system, job):
    rows = system.sql("SELECT error_code FROM jobs_attempt WHERE job_id = %s ORDER BY number", [job["id"]])
    return [code for (code,) in rows]


def exhausting_once(system, site, path, page):
    def answer(_):
        if len(site.visits_to(path)) == 1:
            leave_descriptors(process_of(system, "worker").pid, 1)
        return page

    return site.add(path, answer)


def test_a_stylesheet_that_got_no_socket_is_loaded_by_the_next_attempt(system, site, other_site):
    system.cli("allow", site.address)
    system.cli("allow", other_site.address)
    stylesheet = other_site.add("/style.css", Reply("p {color: red}", content_type="text/css"))
    url = exhausting_once(system, site, "/", f"<link rel=stylesheet href={stylesheet}><p>Here")

    job = run_job(system, url=url, output="screenshot")

    assert (job["state"], job["warnings"]) == ("succeeded", [])
    assert attempt_errors(system, job) == ["out_of_sockets", ""]
    assert len(other_site.visits_to("/style.css")) == 1


def test_a_job_that_has_acted_is_not_repeated(system, site, other_site):
    system.cli("allow", site.address)
    system.cli("allow", other_site.address)
    exhausting_once(system, site, "/order", f"<img src={other_site.url('/receipt.png')}>")
    url = site.add("/", "<form method=post action=/order><button>Order</button></form>")

    job = run_job(system, url=url, steps=[{"do": "click", "selector": "button"}], output="screenshot")

    assert (job["error"]["kind"], job["error"]["code"]) == ("infrastructure", "outcome_unknown")
    assert len(site.visits_to("/order")) == 1


def test_large_jobs_leave_the_worker_and_its_driver_small(system, site):
    system.cli("allow", site.address)
    with_playwright = {"steps": [{"do": "evaluate", "script": "1", "as": "one"}]}
    run_job(system, url=site.add("/", "<p>Here"), output="screenshot", **with_playwright)
    worker, driver = process_of(system, "worker"), process_of(system, "driver")
    before = worker.memory_info().rss + driver.memory_info().rss

    requests = [
        {"url": site.add("/tall", noise_page(40_000)), "output": {"type": "screenshot", "full_page": True}},
        {"html": f"<p>Here<!-- {os.urandom(15 * MB).hex()} -->", "output": "screenshot"},
    ]
    jobs = [run_job(system, **request, **with_playwright) for request in requests]

    assert [job["state"] for job in jobs] == ["succeeded", "succeeded"]
    until(lambda: worker.memory_info().rss + driver.memory_info().rss < before + 100 * MB, PATIENCE_S)


def test_a_large_download_is_stored_whole(system, site):
    system.cli("allow", site.address)
    data = os.urandom(20 * MB)
    step = {"do": "download", "url": site.add("/data.bin", Reply(data, content_type="application/octet-stream"))}

    job = run_job(system, url=site.add("/", "<p>Here"), steps=[step])

    stored = system.api.get(f"jobs/{job['id']}/artifacts/data.bin").content
    assert hashlib.sha256(stored).digest() == hashlib.sha256(data).digest()
    assert not [file for file in process_of(system, "worker").open_files() if "downloads" in file.path]


def test_a_host_near_its_pids_max_starts_nothing_and_says_why():
    with cgroups.pids_limited_or_skip(4000) as cgroup, System(command=cgroup.around(LOADLINE)) as system:
        assert (the_host(system)["pids_max"], the_host(system)["shortage"]) == (4000, "")
        cgroup.set_pids_max(cgroup.pids_current + 50)
        until(lambda: the_host(system)["shortage"] == "processes")
        job_id = system.api.post("jobs", json={"html": "<p>Here", "output": "screenshot"}).json()["id"]

        assert "short of processes" in system.cli("status", check=False).stdout
        assert "short of processes" in system.api.get(f"{system.url}/readyz").text
        assert system.api.get(f"jobs/{job_id}").json()["state"] == "queued"
        cgroup.set_pids_max(4000)
        assert finished(system, job_id)["state"] == "succeeded"

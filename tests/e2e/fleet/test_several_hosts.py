"""Two hosts, and the database and storage that they share."""

import os
import signal
import threading

import httpx
import psycopg
import pytest

from apps.fleet.models import HEARTBEAT_TIMEOUT
from tests.support.fleet import Fleet
from tests.support.servers.aws import KEY, SECRET
from tests.support.servers.s3 import BUCKET
from tests.support.servers.sites import Reply, Site
from tests.support.system import PATIENCE_S
from tests.support.waiting import until

WAIT = {"Prefer": "wait=110"}


@pytest.fixture(scope="module")
def site():
    with Site() as running:
        yield running


@pytest.fixture(scope="module")
def fleet(site):
    with Fleet() as running:
        running.cli("allow", site.address)
        for name in ("a", "b"):
            running.start_worker(name)
        running.wait_ready("a", "b")
        yield running
        assert not [text for text in (KEY, SECRET, "Traceback", "traceback") if text in running.output], running.output


def submit(fleet, **job):
    response = fleet.api.post("jobs", json={"timeout_s": 100, "output": "content", **job})
    assert response.status_code == 202, response.text
    return response.json()["id"]


def succeeded(fleet, job_id):
    job = fleet.api.get(f"jobs/{job_id}", headers=WAIT).json()
    assert job["state"] == "succeeded", job
    return job


def download(fleet, job):
    return fleet.api.get(httpx.URL(fleet.url).join(job["artifacts"][0]["url"]))


def run_on_both(fleet, site):
    """Holds every job at the site until each host has one."""
    release, ids = threading.Event(), []
    url = site.add(f"/held-{len(site.pages)}", lambda visit: release.wait(200) and "<h1>Held</h1>")
    running = """
        SELECT count(DISTINCT host_id) FROM jobs_lease JOIN fleet_group ON fleet_group.id = group_id
        WHERE ended_at IS NULL
    """
    for _ in range(1 + max(host["provisional_limit"] for host in fleet.api.get("hosts").json()["results"])):
        ids.append(submit(fleet, url=url))
    until(lambda: fleet.sql(running) == [(2,)], PATIENCE_S)
    release.set()
    return [succeeded(fleet, job_id) for job_id in ids]


class Undisturbed:
    """Asserts on exit, once every agent has had time to check the others, that no host was lost and no group closed."""

    def __init__(self, fleet):
        self._fleet = fleet

    def __enter__(self):
        ((self._since,),) = self._fleet.sql("SELECT max(id) FROM core_event")

    def __exit__(self, failure, *_):
        if not failure:
            ((back,),) = self._fleet.sql("SELECT now()")
            heard = "SELECT bool_and(heartbeat_at > %s) FROM fleet_host"
            until(lambda: self._fleet.sql(heard, [back + HEARTBEAT_TIMEOUT * 2 / 3])[0][0], PATIENCE_S)
            harm = "SELECT kind, subject, data FROM core_event WHERE id > %s AND kind IN ('host.lost', 'group.closed')"
            assert [event for event in self._fleet.sql(harm, [self._since]) if event[2].get("reason") != "idle"] == []


def test_both_hosts_run_jobs_and_web_serves_their_artifacts_from_s3(fleet, site):
    jobs = run_on_both(fleet, site)
    assert {job["attempts"][0]["host"] for job in jobs} == {"a", "b"}
    assert all("<h1>Held</h1>" in download(fleet, job).text for job in jobs)
    assert fleet.stored_keys() == {key for (key,) in fleet.sql("SELECT key FROM jobs_artifact")}
    assert not [path for machine in (fleet.front, *fleet.workers.values()) for path in machine.data.glob("artifacts/*")]


def test_a_large_artifact_arrives_whole_and_a_missing_one_is_not_found(fleet, site):
    text = os.urandom(1_500_000).hex()
    job = succeeded(fleet, submit(fleet, url=site.add("/large", f"<p>Large<!--{text}--></p>")))
    assert text in download(fleet, job).text
    ((key,),) = fleet.sql("SELECT key FROM jobs_artifact WHERE job_id = %s", [job["id"]])
    fleet.storage.client.delete_object(Bucket=BUCKET, Key=key)
    assert download(fleet, job).json()["code"] == "not_found"


def test_storage_going_away_harms_no_host_and_loses_no_job(fleet, site):
    earlier = succeeded(fleet, submit(fleet, html="<p>Earlier"))
    with Undisturbed(fleet):
        fleet.storage.relay.partition()
        try:
            during = submit(fleet, html="<p>During")
            for _ in range(2):  # each waits for the storage's timeouts, and together they outlast SILENCE
                response = download(fleet, earlier)
                assert (response.status_code, response.json()["code"]) == (503, "unavailable")
            assert fleet.health() == 200
        finally:
            fleet.storage.relay.heal()
    assert "During" in download(fleet, succeeded(fleet, during)).text
    assert "Earlier" in download(fleet, earlier).text


@pytest.mark.parametrize("how", ["stopped", "silent"])
@pytest.mark.acceptance
def test_the_database_going_away_harms_no_host(fleet, site, how):
    relays = [machine.relay for machine in (fleet.front, *fleet.workers.values())] if how == "silent" else []
    fleet.api.get("hosts")
    with Undisturbed(fleet):
        for relay in relays:
            relay.partition()
        if how == "stopped":
            fleet.stop_database()
        try:
            # Each waits 10 s or more for a connection, and together they outlast SILENCE.
            assert fleet.health() == 503
            assert fleet.api.post("jobs", json={"html": "<p>"}).json()["code"] == "unavailable"
        finally:
            for relay in relays:
                relay.forget()
                relay.heal()
            fleet.start_database()
        until(lambda: fleet.health() == 200, PATIENCE_S)
    assert len({job["attempts"][0]["host"] for job in run_on_both(fleet, site)}) == 2


def test_a_partitioned_host_stops_its_job_before_it_runs_elsewhere_and_works_again(fleet, site):
    done = threading.Event()
    site.add("/beat", lambda visit: Reply("done" if done.is_set() else ""))
    script = (
        "for (;;) { if (await (await fetch('/beat?RUN')).text()) break; await new Promise(r => setTimeout(r, 100)) }"
    )
    page = f"<script type=module>{script}; document.body.id = 'done'</script><body>Beating"
    url = site.add("/beating", lambda visit: page.replace("RUN", str(len(site.visits_to("/beating")))))

    def beats(run):
        return [visit.at for visit in site.visits_to("/beat") if visit.target.endswith(f"?{run}")]

    job_id = submit(fleet, url=url, wait_for="#done", repeatable=True)
    until(lambda: beats(1), PATIENCE_S)
    cut_off = fleet.api.get(f"jobs/{job_id}").json()["attempts"][0]["host"]
    fleet.workers[cut_off].relay.partition()
    try:
        until(lambda: len(beats(2)) > 10, PATIENCE_S)
        until(lambda: fleet.api.get(f"hosts/{cut_off}").json()["state"] == "lost", PATIENCE_S)
    finally:
        fleet.workers[cut_off].relay.heal()
    fleet.wait_ready(cut_off)
    done.set()
    first, second = succeeded(fleet, job_id)["attempts"]
    assert (first["error_kind"], first["host"] == second["host"]) == ("infrastructure", False)
    assert max(beats(1)) < site.visits_to("/beating")[1].at
    until(lambda: fleet.api.get("leases?live=true").json()["results"] == [], PATIENCE_S)
    assert len({job["attempts"][0]["host"] for job in run_on_both(fleet, site)}) == 2


@pytest.mark.acceptance
def test_a_partitioned_worker_can_still_be_stopped(fleet):
    worker = fleet.workers["b"]
    worker.relay.partition()
    worker.process.terminate()
    assert worker.process.wait(PATIENCE_S) == 0
    worker.assert_nothing_left()
    worker.relay.heal()
    fleet.start_worker("b")
    fleet.wait_ready("b")


def test_a_frozen_web_does_not_hold_a_classs_row_for_ever(fleet):
    lock = "SELECT 1 FROM policies_workloadclass FOR NO KEY UPDATE"
    responses = []
    request = threading.Thread(target=lambda: responses.append(fleet.api.post("jobs", json={"html": "<p>"})))
    with psycopg.connect(host=str(fleet.front.database.sockets), user="loadline", dbname="postgres") as other:
        other.execute(lock)
        request.start()
        waiting = "SELECT pid FROM pg_stat_activity WHERE %s = ANY(pg_blocking_pids(pid))"
        ((pid,),) = until(lambda: fleet.sql(waiting, [other.info.backend_pid]))
        fleet.web.send_signal(signal.SIGSTOP)
    try:
        state = "SELECT state FROM pg_stat_activity WHERE pid = %s"
        until(lambda: fleet.sql(state, [pid]) == [("idle in transaction",)])
        assert fleet.sql(lock) == [(1,)]
    finally:
        fleet.web.send_signal(signal.SIGCONT)
        request.join()
    assert responses[0].json()["code"] == "unavailable"

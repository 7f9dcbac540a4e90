"""Releases on running systems, with real browsers. Nothing here depends on how fast either release is."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pytest

from apps.machine.browser_builds import find_browser
from tests.support.fleet import Fleet
from tests.support.servers.sites import Reply, Site
from tests.support.system import PATIENCE_S, System
from tests.support.waiting import until

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(10 * PATIENCE_S)]

FONT = (files("unfold") / "static/unfold/fonts/inter/Inter-Medium.woff2").read_bytes()
PAGE = """
    <style>@font-face { font-family: Web; src: url(/font) } body { font: 40px Web, monospace }</style>
    <p>Prices for the winter, in a font of our own</p>
"""


@pytest.fixture(scope="module")
def site():
    with Site() as running:
        running.add("/font", Reply(FONT, content_type="font/woff2"))
        running.add("/page", lambda visit: time.sleep(0.5) or PAGE)  # or a comparison would take all the CPU there is
        yield running


@pytest.fixture(scope="module")
def system(site):
    with System() as running:
        job = {"url": site.url("/page"), "output": "screenshot", "viewport": {"width": 480, "height": 240}}
        routes = [{"name": "narrow", "allow_private": [site.address], "max_jobs": 2}]
        classes = [{"name": "prices", "route": "narrow", "representative": job}, {"name": "orders"}]
        running.cli("apply", "-", input=json.dumps({"routes": routes, "classes": classes}))
        running.cli("release", "add", "plain", find_browser(), "--option=--disable-remote-fonts")
        until(lambda: "plain" in running.api.get("hosts").json()["results"][0]["releases"], PATIENCE_S)
        yield running
        assert "traceback" not in running.output.lower(), running.output


def test_a_release_goes_through_canary_promotion_and_rollback_and_no_job_fails(system):
    ((baseline,),) = system.sql("SELECT name FROM policies_release WHERE is_default")
    ran_on, is_over = [], threading.Event()

    def keep_submitting():
        while not is_over.is_set():
            job = {"class": "orders", "html": "<p>An order", "output": "content"}
            since = ran_on  # the list as of submission: a running job may end after later ones
            finished = system.api.post("jobs", json=job, headers={"Prefer": "wait=110"}).json()
            assert finished.get("state") == "succeeded", finished
            (attempt,) = finished["attempts"]
            since.append(attempt["release"])

    def wait_for(condition):
        until(lambda: condition() or any(future.done() and future.result() for future in clients), 2 * PATIENCE_S)

    def only_on(release):
        nonlocal ran_on
        ran_on = []
        wait_for(lambda: len(ran_on) >= 4)
        assert set(ran_on) == {release}

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(keep_submitting) for _ in range(2)]
        try:
            only_on(baseline)
            system.cli("release", "approve-profiles", "plain", "--class", "orders")
            system.cli("release", "canary", "plain", "--class", "orders", "--for-evidence", "--slowdown", 10)
            wait_for(lambda: ran_on.count("plain") >= 30)
            system.cli("release", "promote", "plain", "--class", "orders")
            only_on("plain")
            system.cli("release", "rollback")
            only_on(baseline)
        finally:
            is_over.set()
    for client in clients:
        client.result()
    on_candidate = "SELECT DISTINCT grp.state FROM fleet_group grp JOIN policies_release own ON own.id = release_id"
    until(lambda: system.sql(f"{on_candidate} WHERE own.name = 'plain'") == [("closed",)], PATIENCE_S)


def test_a_candidate_that_loses_a_font_is_blocked_on_its_output(system):
    compare = ("release", "compare", "plain", "--class", "prices", "--yes", "--json")
    done = system.cli(*compare, check=False, timeout=6 * PATIENCE_S)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "blocked"), done.stderr
    assert "Its output differs. Pixels: " in done.stdout
    shown = system.sql("SELECT side, key FROM rollouts_comparisonfile WHERE is_shown AND content_type = 'image/png'")
    pictures = {side: (system.data / "artifacts" / key).read_bytes() for side, key in shown}
    assert pictures.keys() == {"baseline", "candidate", "marked"}
    assert len(set(pictures.values())) == 3
    until(lambda: system.api.get(f"{system.url}/readyz").is_success, PATIENCE_S)


def start_from_image(fleet, name, chromium_path):
    """Hosts on one machine share its copies of browsers. This one runs in place, and answers only to its own host."""
    browser = fleet.front.root / f"browser-{name}"
    elsewhere = f'[ "$1" = --version ] && [ "$IMAGE" != {name} ] && exit 1'
    browser.write_text(f'#!/bin/sh\n# {browser}\n{elsewhere}\nexec "{chromium_path}" "$@"\n')
    browser.chmod(0o755)
    fleet.start_worker(name, env={"LOADLINE_BROWSER": str(browser), "IMAGE": name, "LOADLINE_OS_IMAGE": name})


def test_a_host_with_only_the_candidate_is_not_ready_and_is_compared_with_its_like(chromium_path):
    with Fleet() as fleet:
        start_from_image(fleet, "old", chromium_path)
        fleet.wait_ready("old")
        start_from_image(fleet, "new", chromium_path)
        until(lambda: fleet.api.get("hosts/new").json().get("state") == "standby", PATIENCE_S)
        assert [fleet.api.get(f"{fleet.url}/readyz?host={host}").status_code for host in ("old", "new")] == [200, 503]

        (candidate,) = fleet.api.get("hosts/new").json()["releases"]
        comparing = fleet.front.spawn("release", "compare", candidate, "--yes")
        far_enough = "jsonb_array_length(document -> 'blocks') >= 2 OR finished_at IS NOT NULL"
        until(lambda: fleet.sql(f"SELECT id FROM rollouts_comparison WHERE {far_enough}"), 2 * PATIENCE_S)
        sides = """
            SELECT DISTINCT host.name, own.is_default FROM jobs_attempt attempt
            JOIN jobs_job job ON job.id = job_id AND job.reservation_id IS NOT NULL AND job.state = 'succeeded'
            JOIN fleet_host host ON host.id = attempt.host_id JOIN policies_release own ON own.id = attempt.release_id
        """
        assert sorted(fleet.sql(sides)) == [("new", False), ("old", True)], fleet.sql("TABLE rollouts_comparison")
        comparing.terminate()
        comparing.wait(PATIENCE_S)
        assert fleet.sql("SELECT DISTINCT state FROM fleet_reservation") == [("ended",)]

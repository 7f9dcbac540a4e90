"""Comparing real browsers with the default tolerances, on an idle machine.

RUNS sets the count. FULL_BROWSER is a full Chromium, and OTHER_BROWSER a headless shell of another version.
"""

import json
import os
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from benchmarks.support import pages
from tests.support.system import System
from tests.support.waiting import until

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(0)]

RUNS = int(os.environ.get("RUNS", 10))
LONGEST_S = 720


@pytest.fixture
def system(site):
    policy = {
        "routes": [{"name": "default", "allow_private": [site.address]}],
        "classes": [{"name": "reports", "representative": {"url": site.add("/table", pages.TABLE)}}],
    }
    with System() as running:
        running.cli("apply", "-", input=json.dumps(policy))
        yield running


def browser(variable, usual=""):
    return os.environ.get(variable) or shutil.which(usual) or pytest.skip(f"{variable} names no browser.")


def compare(system, name, capsys):
    began = time.monotonic()
    done = system.cli(
        "release", "compare", name, "--class", "reports", "--yes", "--json", check=False, timeout=LONGEST_S
    )
    verdict = json.loads(done.stdout)["verdict"]
    assert verdict, done.stderr
    ((progress, blocks),) = system.sql(
        "SELECT progress, jsonb_array_length(document->'blocks') FROM rollouts_comparison ORDER BY id DESC LIMIT 1"
    )
    with capsys.disabled():
        print(f"\n  {verdict} after {blocks} blocks and {time.monotonic() - began:.0f} s. {progress}", end="")
    return verdict


def test_the_same_build_passes_nine_times_in_ten_and_is_never_blocked(system, chromium_path, capsys):
    system.cli("release", "add", "same", chromium_path)
    verdicts = Counter(compare(system, "same", capsys) for _ in range(RUNS))
    assert verdicts["blocked"] == 0
    assert verdicts["pass"] >= 0.9 * RUNS


def test_full_chromium_against_the_headless_shell_is_blocked_every_time(system, capsys):
    system.cli("release", "add", "full", browser("FULL_BROWSER", "chromium"))
    assert {compare(system, "full", capsys) for _ in range(-(-RUNS // 2))} == {"blocked"}
    assert system.api.post("releases/full/promote", json={"class": "reports"}).json()["code"] == "gate_blocked"


def approve_measured(system, *options):
    report = json.loads(system.cli("measure", "reports", "--quick", "--yes", "--json", *options, timeout=300).stdout)
    request = system.api.post("limit-requests", json={"measurement": report["id"]}).raise_for_status().json()
    system.api.post(f"limit-requests/{request['id']}/approve", json={}).raise_for_status()
    return report["recommendation"]["jobs_per_s"]


@contextmanager
def arriving(system, job, rate):
    """Submit the job at a fixed rate, without waiting for earlier ones. Yield the list of status codes."""
    statuses, stopping, began = [], threading.Event(), time.monotonic()

    def send():
        while not stopping.wait(began + len(statuses) / rate - time.monotonic()):
            statuses.append(system.api.post("jobs", json=job).status_code)

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send)
        try:
            yield statuses
        finally:
            stopping.set()
        sending.result()


def test_two_versions_go_through_canary_promotion_and_rollback_under_load_and_lose_no_job(system, site, capsys):
    system.cli("release", "add", "other", browser("OTHER_BROWSER"))
    baseline, other = (version for (version,) in system.sql("SELECT version FROM policies_release ORDER BY id"))
    assert baseline != other
    assert compare(system, "other", capsys) == "pass"
    capacity = min(approve_measured(system), approve_measured(system, "--release", "other"))
    system.cli("release", "approve-profiles", "other", "--class", "reports")

    def latest(count):
        query = """
            SELECT version FROM jobs_attempt JOIN policies_release release ON release.id = release_id
            WHERE counts_for_id IS NOT NULL ORDER BY jobs_attempt.id DESC LIMIT %s
        """
        return Counter(version for (version,) in system.sql(query, [count]))

    def act(action):
        response = system.api.post(f"releases/other/{action}", json={"class": "reports"})
        assert response.is_success, response.text

    with arriving(system, {"class": "reports", "url": site.url("/table")}, 0.7 * capacity) as statuses:
        until(lambda: latest(50) == {baseline: 50}, 120)
        act("canary")
        until(lambda: min(latest(200)[version] for version in (baseline, other)) >= 40, 120)
        act("promote")
        until(lambda: latest(60) == {other: 60}, 120)
        act("rollback")
        until(lambda: latest(60) == {baseline: 60}, 120)
    ours = (
        "FROM jobs_job WHERE trial_host_id IS NULL AND workload_class_id = (SELECT max(id) FROM policies_workloadclass)"
    )
    until(lambda: not system.sql(f"SELECT id {ours} AND finished_at IS NULL"), 120)
    ((longest_s,),) = system.sql(f"SELECT date_part('epoch', max(finished_at - created_at)) {ours}")
    with capsys.disabled():
        print(
            f"\n  {baseline} to {other}: {len(statuses)} jobs at {0.7 * capacity:.1f}/s, the longest {longest_s:.1f} s"
        )
    assert set(statuses) == {202}
    assert system.sql(f"SELECT state, attempt_count, count(*) {ours} GROUP BY 1, 2") == [
        ("succeeded", 1, len(statuses))
    ]

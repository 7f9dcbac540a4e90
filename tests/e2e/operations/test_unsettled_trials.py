"""Measurements and comparisons, with real browsers, of pages that do not always settle."""

import json
import threading
import time

import pytest

from apps.machine.browser_builds import find_browser
from tests.e2e.operations.test_releases import FONT
from tests.support.servers.sites import Reply, Site
from tests.support.system import PATIENCE_S, System
from tests.support.waiting import until

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(5 * PATIENCE_S)]

FETCH = "fetch('{}').then(() => document.body.textContent = 'Done')"
PAGES = {
    "crowded": FETCH.format("/one-at-a-time"),
    "endless": FETCH.format("/never"),
    "needs-font": f"new FontFace('Web', 'url(/font)').load().catch(() => {FETCH.format('/never')})",
}


@pytest.fixture(scope="module")
def system():
    turn = threading.Lock()

    def never(visit):
        site.closing.wait()

    def one_at_a_time(visit):
        if not turn.acquire(blocking=False):
            return never(visit)
        time.sleep(0.7)
        turn.release()
        return "{}"

    with Site() as site, System() as running:
        site.pages |= {
            "/never": never,
            "/one-at-a-time": one_at_a_time,
            "/font": Reply(FONT, content_type="font/woff2"),
        }
        urls = {name: site.add(f"/{name}", f"<p>Loading<script>{script}</script>") for name, script in PAGES.items()}
        # The wait for a page ends after 10 s. The timeout leaves a busy machine time for the capture after that.
        classes = [{"name": name, "representative": {"url": url, "timeout_s": 25}} for name, url in urls.items()]
        routes = [{"name": "default", "allow_private": [site.address]}]
        running.cli("apply", "-", input=json.dumps({"routes": routes, "classes": classes}))
        running.cli("release", "add", "plain", find_browser(), "--option=--disable-remote-fonts")
        until(lambda: "plain" in running.api.get("hosts").json()["results"][0]["releases"], PATIENCE_S)
        yield running
        assert "traceback" not in running.output.lower(), running.output


def follow(system, path, has_enough):
    """Poll a measurement or a comparison until it has shown enough or has ended. Cancel it, and return its report."""

    def read():
        report = system.api.get(path).json()
        return report if report["finished_at"] or has_enough(report) else None

    report = until(read, 2 * PATIENCE_S)
    system.api.post(f"{path}/cancel")
    return report


def measure(system, name, steps):
    started = system.api.post("measurements?confirm=true", json={"class": name}).raise_for_status().json()
    return follow(system, f"measurements/{started['id']}", lambda report: len(report["steps"]) >= steps)


def compare(system, name, blocks):
    response = system.api.post("releases/plain/compare?confirm=true", json={"class": name}).raise_for_status()
    [started] = response.json()["results"]
    return follow(system, f"comparisons/{started['id']}", lambda report: len(report["blocks"]) >= blocks)


def test_a_step_fails_when_pages_that_settle_alone_no_longer_do(system):
    report = measure(system, "crowded", steps=2)
    alone, loaded = report["steps"][:2]
    assert (report["settles_alone"], alone["missed"]) == (True, None)
    assert loaded["missed"] == "success_rate" and loaded["error_codes"].get("not_settled"), loaded
    assert "Pages that did not settle" in system.cli("measurement", "show", report["id"]).stdout


def test_a_page_that_never_settles_is_held_against_no_step_and_no_release(system):
    report = measure(system, "endless", steps=1)
    assert (report["settles_alone"], report["steps"][0]["missed"]) == (False, None)
    assert "does not settle even when it runs alone" in report["notes"][0]

    report = compare(system, "endless", blocks=2)
    assert report["settles_alone"] is False
    assert [block["step"]["completed"] > 0 for block in report["blocks"][:2]] == [True, True]


def test_a_candidate_on_which_the_page_does_not_settle_is_blocked(system):
    report = compare(system, "needs-font", blocks=2)
    assert (report["state"], report["settles_alone"]) == ("blocked", True)
    assert "settles when it runs alone on the baseline, and did not on the candidate" in report["progress"]

"""A new system, from its first job to its first limit. The tests are in the order of a first day."""

import json
import os
import re
import subprocess
import threading
import time

import pytest
from playwright.sync_api import expect

from apps.capacity.measurement.durations import QUICK_S
from tests.e2e.console.support import faults_of, follow, section
from tests.support.system import PATIENCE_S
from tests.support.waiting import until

pytestmark = pytest.mark.calm

ROUTE_CEILING = 3


class SlowPage:
    """Counts the visits that it is answering. While `open` is clear, it answers none."""

    def __init__(self):
        self.open, self._lock = threading.Event(), threading.Lock()
        self.open.set()
        self.now = self.most = 0

    def __call__(self, visit):
        with self._lock:
            self.now += 1
            self.most = max(self.most, self.now)
        self.open.wait(PATIENCE_S)
        time.sleep(0.5)
        with self._lock:
            self.now -= 1
        return "<h1>Served</h1>"


def test_a_newcomer_tries_a_job_and_runs_its_curl_line(system, page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    expect(page.get_by_role("heading", name="Healthy")).to_be_visible()
    page.get_by_role("link", name="Try one").click()
    expect(page.get_by_role("textbox", name="URL")).to_be_hidden()
    page.get_by_role("textbox", name="HTML").fill("<h1>It's $HOME</h1>")
    page.get_by_role("radio", name="Content").check()
    page.get_by_role("button", name="Run the job").click()
    expect(page.locator(".ll-files pre")).to_contain_text("<h1>It's $HOME</h1>")
    expect(page.locator(".ll-waterfall")).to_contain_text("Loading the page")

    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    line = page.evaluate("navigator.clipboard.readText()")
    env = {"PATH": os.environ["PATH"], "TOKEN": system.api.headers["Authorization"].removeprefix("Bearer ")}
    subprocess.run(["/bin/sh", "-c", line], env=env, cwd=system.root, check=True, timeout=PATIENCE_S)
    assert "<h1>It's $HOME</h1>" in (system.root / "output.html").read_text()


def test_the_next_step_leads_a_new_system_to_its_first_measurement(system, site, page):
    site.add("/report", "<h1 id=total>Served</h1>")
    follow(page, "Open the checklist")
    card = page.locator(".ll-next")

    def take(step, typed):
        """By keyboard alone, once the form is open: the link has put the cursor in the field."""
        card.get_by_role("link", name=step).click()
        expect(page.locator("[autofocus]")).to_be_focused()
        page.keyboard.type(typed)
        page.get_by_role("button", name="Save").press("Enter")

    take("Set a representative job", site.url("/report"))
    take("Allow the address on the route", site.address)
    take("Say what to wait for", "#total")
    card.get_by_role("button", name="Keep the default").click()
    take("Give admin an address", "admin@site.example")
    expect(card.get_by_role("link", name="Measure")).to_be_visible()
    assert faults_of(page) == []
    card.get_by_role("link", name="Measure").click()
    expect(page.get_by_role("heading", name="What will happen")).to_be_visible()
    assert system.api.get("readiness").json()["next_step"]["how"].startswith("loadline measure default --host ")


@pytest.mark.timeout(3 * (QUICK_S + PATIENCE_S))
def test_a_limit_is_measured_requested_approved_and_in_force(system, site, visits, page):
    site.add("/report", SlowPage())
    representative = {"url": site.url("/report"), "output": "content"}
    policy = {
        "routes": [{"name": "narrow", "allow_private": [site.address], "max_jobs": ROUTE_CEILING}],
        "classes": [{"name": "reports", "owner": "admin", "route": "narrow", "representative": representative}],
        "users": [{"name": "second", "roles": ["approver"]}],
    }
    system.cli("apply", "-", input=json.dumps(policy))
    system.sql("UPDATE auth_user SET password = (SELECT password FROM auth_user WHERE username = 'admin')")
    # Without the slow refresh, so that only the socket can explain a change.
    page.add_init_script("window.setInterval = () => 0")
    # A run during which the machine's own load changes is rightly inconclusive, and a person would repeat it.
    assert any(_measure(page) == "Conclusive" for _ in range(3)), page.get_by_role("main").inner_text()
    approver = visits.page_of("second")
    limit = _request(page)
    _approve(approver)
    expect(section(page, "Request")).to_contain_text("in force")
    _real_jobs_keep_to_the_limit(system, site, approver, limit)


def _measure(page):
    follow(page.get_by_role("navigation", name="Console"), "Classes")
    page.get_by_role("link", name="reports", exact=True).click()
    expect(section(page, "Limits in force")).to_contain_text("Provisional")
    page.get_by_role("link", name="Measure", exact=True).click()
    page.get_by_label("Length").select_option("quick")
    page.get_by_role("button", name="Start measuring").click()
    expect(page.get_by_role("main")).to_contain_text("will take no other work for 2 minutes at most")
    page.get_by_role("button", name="Start measuring").click()

    expect(page.get_by_role("button", name="Cancel measurement")).to_be_visible()
    page.evaluate("window.isTheSamePage = true")
    throughput = page.get_by_role("img", name="Throughput against concurrency")
    expect(throughput.locator("circle").first).to_be_visible()
    section(page, "Phase: total (ms)").locator("summary").click()

    ended = section(page, "Measurement").get_by_text(re.compile("^(Conclusive|Inconclusive)$"))
    expect(ended).to_be_visible(timeout=(QUICK_S + PATIENCE_S) * 1000)
    expect(section(page, "Phase: total (ms)").get_by_text("Step of 1")).to_be_visible()
    assert page.evaluate("window.isTheSamePage")
    return ended.inner_text()


def _request(page):
    expect(page.get_by_role("img", name="Throughput against concurrency")).to_contain_text("Recommended limit")
    page.get_by_role("link", name="Request this limit").click()
    # Below the route's ceiling, or that would explain what real jobs then do.
    limit = min(int(page.get_by_label("Limit per host").input_value()), ROUTE_CEILING - 1)
    page.get_by_label("Limit per host").fill(str(limit))
    page.get_by_label("Limit per group").fill(str(limit))
    page.get_by_label("Reason").fill("The site is small.")
    page.get_by_role("button", name="Request", exact=True).click()
    expect(section(page, "You cannot approve this")).to_contain_text("another approver decides: second")
    return limit


def _approve(page):
    section(page, "Waiting for you").get_by_role("link", name="Request 1").click()
    expect(section(page, "The change")).to_contain_text("Provisional")
    expect(page.get_by_role("img", name="Latency against concurrency")).to_be_visible()
    page.get_by_role("link", name="Approve", exact=True).click()
    page.get_by_label("Comment").fill("The evidence holds.")
    page.get_by_role("button", name="Approve", exact=True).click()
    expect(section(page, "Request")).to_contain_text("The evidence holds.")


def _real_jobs_keep_to_the_limit(system, site, page, limit):
    page.goto(f"{system.url}/admin/fleet/host/")
    site.add("/real", real := SlowPage())
    real.open.clear()
    job = {"class": "reports", "url": site.url("/real"), "output": "content", "timeout_s": PATIENCE_S}
    jobs = [system.api.post("jobs", json=job).raise_for_status().json()["id"] for _ in range(3 * ROUTE_CEILING)]
    until(lambda: real.now >= limit, PATIENCE_S)
    expect(page.get_by_role("main")).to_contain_text(f"reports {limit} of {limit} Approved")
    real.open.set()
    for job_id in jobs:
        assert system.api.get(f"jobs/{job_id}", headers={"Prefer": "wait=30"}).json()["state"] == "succeeded"
    assert real.most == limit

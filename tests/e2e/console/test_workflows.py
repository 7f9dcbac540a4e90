"""What owners, approvers and people on call do in the console. Each test leaves the system serving."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from apps.machine.browser_builds import find_browser
from apps.rollouts.promotion import gate
from tests.e2e.console.support import DESK, ENDLESS, PHONE, expect_connection, faults_of, follow, press, section, submit
from tests.support.factories.recordings import change, export, navigate, on
from tests.support.servers.shop import PASSWORD, Shop
from tests.support.system import PATIENCE_S
from tests.support.waiting import until

ENV = {"LOADLINE_READING_PERIOD_S": "0.5"}


def add(system, kind, **entry):
    return system.api.post(kind, json=entry).raise_for_status().json()


def ended(system, job):
    return system.api.get(f"jobs/{job}", headers={"Prefer": "wait=110"}).json()


def go(page, title):
    link = page.locator(".ll-menu a").filter(has_text=re.compile(f"^[a-z_]*{title}$"))  # after its icon's name
    link.wait_for(state="attached")
    if not link.is_visible():
        link.locator("..").locator("summary").click()
    with page.expect_navigation():
        link.click()


def as_file(recording):
    return {"name": "recording.json", "mimeType": "application/json", "buffer": json.dumps(recording).encode()}


def test_a_host_is_paused_drained_and_retired_from_the_fleets_page(system, page):
    go(page, "Fleet")
    tile, job = page.locator(".ll-host"), submit(system, **ENDLESS)
    expect(tile.locator(".ll-context")).to_contain_text("Active")

    def control(verb, *foreseen):
        tile.get_by_role("link", name=f"{verb} the host").click()
        for text in foreseen:
            expect(page.get_by_role("main")).to_contain_text(text)
        press(page, verb)
        expect(page.get_by_text("Done: the host")).to_be_visible()

    control("Pause", "keeps its browsers warm", "Running jobs: 1.", "No other host can run the jobs of: default")
    expect(tile.locator("> .ll-line")).to_contain_text("Paused")
    control("Drain", "closes each browser when its jobs have ended", "Running jobs: 1.")
    expect(tile.locator(".ll-group")).to_have_text([re.compile("Draining")])
    assert system.api.get(f"jobs/{job}").json()["state"] == "running"
    system.api.post(f"jobs/{job}/cancel").raise_for_status()
    expect(tile).to_contain_text("No browser is open.")
    control("Retire", "no longer counts as a host", "Running jobs: 0. Open groups: 0.")
    expect(tile).to_have_count(0)
    go(page, "Overview")
    expect(page.get_by_role("heading", name="No job can run")).to_be_visible()

    go(page, "Fleet")
    page.get_by_role("link", name="Retired").click()
    control("Resume")
    assert ended(system, submit(system))["state"] == "succeeded"


@pytest.mark.acceptance
def test_jobs_are_filtered_cancelled_and_run_again(system, page):
    add(system, "classes", name="errands")
    failing = {"class": "errands", "steps": [{"do": "evaluate", "script": "missing()"}]}
    failed, _ = submit(system, **failing), submit(system, steps=failing["steps"])
    running = submit(system, **ENDLESS, **{"class": "errands"})

    def open_only(state, job):
        go(page, "Jobs")
        page.get_by_role("combobox", name="State").select_option(state)
        page.get_by_role("combobox", name="Class").select_option("errands")
        with page.expect_navigation():
            press(page, "Search")
        expect(page.locator("tbody tr")).to_have_text([re.compile(job[:8])])
        follow(page, job[:8])

    open_only("running", running)
    press(page, "Cancel job")
    expect(section(page, "Job").locator(".ll-label")).to_have_text("Cancelled")

    open_only("failed", failed)
    expect(page.get_by_role("main")).to_contain_text("What to do: Correct the step's script.")
    follow(page, "Run again")
    page.get_by_label("It is safe to run again").check()
    press(page, "Run again")
    expect(section(page, "Job")).to_contain_text(f"Retry of{failed[:8]}")
    expect(section(page, "Job").locator(".ll-label")).to_have_text("Failed")


def test_the_matrix_of_approvals_is_edited_in_place_by_keyboard(system, page):
    add(system, "classes", name="matrix")
    job = {"class": "matrix", "html": "<p>"}
    go(page, "Profile approvals")
    with page.expect_navigation():
        follow(page.locator(".ll-classes"), "matrix")
    page.evaluate("window.stayed = true")
    cell = page.locator(".ll-matrix td").first
    cell.locator("summary").press("Enter")
    cell.get_by_label("Reason").fill("A trial")
    assert faults_of(page) == []
    page.keyboard.press("Enter")
    expect(cell).to_contain_text("Its jobs are refused")
    assert system.api.post("jobs", json=job).json()["code"] == "profile_not_approved"
    expect(cell.get_by_role("button", name="Approve")).to_be_focused()
    page.keyboard.press("Enter")
    expect(cell).to_contain_text("✓ Approved")
    assert system.api.post("jobs", json=job).status_code == 202
    assert page.evaluate("window.stayed")


@pytest.mark.acceptance
def test_a_class_gets_a_recorded_job_and_a_recorded_login_that_works(system, site, page):
    shop = Shop(site)
    add(system, "routes", name="shop", allow_private=[site.address])
    add(system, "classes", name="shop", route="shop")
    add(system, "identities", name="buyer", **{"class": "shop"})
    system.api.put("identities/buyer/secrets/password", json={"value": "not the password"}).raise_for_status()
    visit = export(navigate(site.url("/account")))
    login = export(navigate(site.url("/login")), change("telltale", "#password"), on("click", "button"))

    go(page, "Classes")
    page.get_by_role("link", name="shop", exact=True).first.click()
    follow(page, "Edit")
    page.get_by_label("Steps, from Chrome's Recorder").set_input_files(as_file(visit))
    page.get_by_label("At the end, expect a text").fill("Your account")
    page.get_by_label("Identity", exact=True).select_option("buyer")
    page.get_by_text("How its identities log in again").click()
    expect(page.get_by_label("Recording of a login")).to_be_hidden()
    page.get_by_role("radio", name="A recording").check()
    page.get_by_label("Recording of a login").set_input_files(as_file(login))
    page.get_by_label("Logged out: an element").fill("#password")
    for label in ("Address", "Login page"):
        expect(page.get_by_label(label, exact=True)).to_be_empty()
    assert faults_of(page) == []
    press(page, "Save")
    expect(section(page, "Login")).to_contain_text("Types the secret password into #password")
    assert not system.sql("SELECT id FROM policies_workloadclass WHERE login::text LIKE '%telltale%'")

    job = {"class": "shop", **system.api.get("classes/shop").json()["representative"]}
    assert ended(system, add(system, "jobs", **job)["id"])["error"]["code"] == "login_required"
    go(page, "Overview")
    follow(section(page, "Waiting for you"), "The identity buyer needs a login")
    press(page, "Allow a login")
    expect(section(page, "Identity")).to_contain_text("Free")
    follow(page, "Set a secret")
    page.get_by_label("Name").fill("password")
    page.get_by_label("Value").fill(PASSWORD)
    press(page, "Save")
    expect(page.get_by_text("Set the secret password.")).to_be_visible()
    assert (ended(system, add(system, "jobs", **job)["id"])["state"], shop.tries) == ("succeeded", 2)


@pytest.mark.acceptance
def test_the_gate_refuses_a_candidate_without_evidence_and_nothing_can_be_rolled_back(system, page):
    system.cli("release", "add", "plain", find_browser(), "--option=--disable-remote-fonts")
    until(lambda: "plain" in system.api.get("hosts").json()["results"][0]["releases"], PATIENCE_S)
    go(page, "Releases")
    follow(page, "plain")
    expect(section(page, "Classes").get_by_role("link", name="Compare").first).to_be_visible()
    expect(page.get_by_role("link", name="Promote")).to_have_count(0)
    release = page.url

    for form, why in (("promote/?class=default", "not been compared"), ("rollback/", "no promotion to roll back")):
        assert page.goto(release + form).status == 409
        expect(section(page, "This cannot be done now")).to_contain_text(why)
        expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)


@pytest.mark.timeout(10 * PATIENCE_S)
@pytest.mark.acceptance
def test_a_release_goes_through_canary_promotion_and_rollback(system, page):
    add(system, "classes", name="orders")
    system.cli("release", "add", "next", find_browser(), "--option=--disable-remote-fonts")
    until(lambda: "next" in system.api.get("hosts").json()["results"][0]["releases"], PATIENCE_S)

    def run_one():
        job = ended(system, submit(system, output="content", **{"class": "orders"}))
        assert job["state"] == "succeeded", job
        return job["attempts"][-1]["release"]

    baseline = run_one()
    go(page, "Releases")
    follow(page, "next")
    release, row = page.url, section(page, "Classes").get_by_role("row", name="orders")
    follow(row, "Approve the profiles")
    press(page, "Approve the profiles")
    row.get_by_role("link", name="Authorise a canary").click()
    page.get_by_label("Roll back if p95 grows by").fill("10")
    press(page, "Authorise a canary for evidence")
    expect(section(page, "Canary").locator(".ll-label")).to_have_text("Running")

    canary = page.context.new_page()
    canary.goto(page.url)
    expect_connection(canary, "Live")
    canary.evaluate("window.stayed = true")
    page.goto(release)
    ran_on = []
    with ThreadPoolExecutor(2) as clients:
        while ran_on.count("next") < gate.MIN_LIVE_JOBS:
            assert len(ran_on) < 20 * gate.MIN_LIVE_JOBS
            ran_on += clients.map(lambda _: run_one(), range(6))
    follow(row, "Promote")
    press(page, "Promote")
    expect(page.get_by_text("Promoted next.")).to_be_visible()
    expect(section(canary, "Canary").locator(".ll-label")).to_have_text("Promoted")
    expect(canary.get_by_role("link", name="Stop the canary")).to_have_count(0)
    expect_connection(canary, "Live")
    assert canary.evaluate("window.stayed")
    until(lambda: run_one() == "next", PATIENCE_S)

    follow(page, "Roll back")
    expect(page.get_by_role("main")).to_contain_text(f"returns from next to {baseline}")
    press(page, "Roll back")
    expect(section(page, "Promotion").locator(".ll-label")).to_have_text("Rollback")
    until(lambda: run_one() == baseline, PATIENCE_S)


def test_a_page_that_stops_being_live_shows_its_last_state(system, page):
    sockets = []
    page.route_web_socket(re.compile("/admin/live"), lambda socket: sockets.append(socket))
    go(page, "Classes")
    add(system, "classes", name="latecomer")
    until(lambda: page.title() and sockets, PATIENCE_S)  # Playwright hands over a socket only during a call
    sockets[-1].close(code=4404)
    expect_connection(page, "Not live")
    expect(page.get_by_role("link", name="latecomer", exact=True).first).to_be_visible()


@pytest.mark.acceptance
def test_an_incident_is_opened_noted_reviewed_and_authorised(system, page):
    go(page, "Incidents")
    follow(page, "Open an incident")
    follow(page.get_by_role("row", name="default"), "Choose")
    expect(page.get_by_role("main")).to_contain_text("It refuses new jobs, on every host.")
    page.get_by_label("What is wrong").fill("The site shows wrong prices.")
    press(page, "Open the incident")
    page.get_by_label("Add a note").fill("Told the site's <b>owner</b>.")
    press(page, "Add the note")
    expect(page.locator("#timeline")).to_contain_text("Told the site's <b>owner</b>.")
    assert system.api.post("jobs", json={"html": "<p>"}).json()["code"] == "admission_paused"

    follow(page, "Review")
    page.get_by_label("What you found").fill("The prices are right again.")
    press(page, "Let it recover")
    follow(page, "Authorise")
    expect(page.get_by_role("main")).to_contain_text("default is admitted as usual again.")
    press(page, "Authorise")
    expect(section(page, "standing").locator("[aria-current]")).to_contain_text("Closed")
    assert faults_of(page) == []
    assert ended(system, submit(system))["state"] == "succeeded"


@pytest.mark.acceptance
def test_a_subscription_from_the_form_is_told_of_its_events(system, site, page):
    bodies = []
    site.add("/hook", lambda visit: bodies.append(visit.body.decode()) or "Thanks")
    add(system, "routes", name="hooks", allow_private=[site.address])
    go(page, "Subscriptions")
    follow(page, "Add subscription")
    page.get_by_label("Name", exact=True).fill("ops")
    page.get_by_label("Webhook URL").fill(site.url("/hook"))
    page.get_by_label("Route").select_option("hooks")
    page.get_by_role("checkbox", name="All job events").check()
    assert faults_of(page) == []
    press(page, "Save")
    expect(page.get_by_text("Saved the subscription ops.")).to_be_visible()
    job = submit(system)
    until(lambda: any(job in body for body in bodies), PATIENCE_S)
    system.api.patch("subscriptions/ops", json={"enabled": False}).raise_for_status()


@pytest.mark.timeout(10 * PATIENCE_S)
@pytest.mark.acceptance
def test_every_page_of_the_sidebar_suits_everyone(system, site, page):
    """Its fixture also holds it to the console's own addresses, and to scripts that do not throw."""
    # So that the lists have rows.
    ended(system, submit(system))
    ended(system, submit(system, steps=[{"do": "evaluate", "script": "missing()"}]))
    add(system, "classes", name="listed")
    add(system, "identities", name="listed", **{"class": "listed"})
    add(system, "routes", name="listed", allow_private=[site.address])
    add(system, "subscriptions", name="listed", events=["incident.*"], route="listed", webhook=site.add("/", "Thanks"))
    add(system, "incidents", reason="The site is slow.", **{"class": "listed"})
    addresses = page.locator('.ll-menu a[href^="/admin/"]').evaluate_all("links => links.map(link => link.pathname)")
    assert len(addresses) > 25
    violations = {}
    for address in addresses:
        assert page.goto(address).status == 200
        for theme, size in (("Dark", DESK), ("Light", PHONE)):
            page.set_viewport_size(size)
            page.locator(".ll-themes").get_by_text(theme).dispatch_event("click")
            expect(page.locator("html")).to_contain_class(theme.lower())
            violations[address, theme] = faults_of(page)
    assert {where: faults for where, faults in violations.items() if faults} == {}

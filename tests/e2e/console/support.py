"""Helpers for using the console in a real browser."""

import re

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.support.system import PATIENCE_S

PASSWORD = "a long and rare password"
DESK, PHONE = {"width": 1400, "height": 900}, {"width": 390, "height": 844}
ENDLESS = {
    "html": "<p>",
    "steps": [{"do": "evaluate", "script": "new Promise(() => {})"}],
    "timeout_s": 10 * PATIENCE_S,
}


class Visits:
    """Opens console pages as different users. Each signs in only once, since checking a password takes a second."""

    def __init__(self, system, browser):
        self._system, self._browser, self._sessions, self._faults = system, browser, {}, []

    def page_of(self, name):
        context = self._browser.new_context(
            base_url=self._system.url, viewport=DESK, storage_state=self._sessions.get(name)
        )
        context.set_default_timeout(PATIENCE_S * 1000)
        context.on("weberror", lambda error: self._faults.append(error.error))
        context.on("request", self._check_address)
        page = context.new_page()
        page.on("websocket", self._check_address)
        page.goto("/")
        if name not in self._sessions:
            page.get_by_label("Username").fill(name)
            page.get_by_label("Password").fill(PASSWORD)
            page.get_by_role("button", name="Sign in").click()
        expect_connection(page, "Live")
        self._sessions[name] = context.storage_state()
        return page

    def stranger(self, viewport):
        """Return a page that has not signed in, and may go to other addresses."""
        page = self._browser.new_page(base_url=self._system.url, viewport=viewport)
        page.set_default_timeout(PATIENCE_S * 1000)
        return page

    def _check_address(self, request):
        if not re.match(rf"(http|ws)://127\.0\.0\.1:{self._system.port}/", request.url):
            self._faults.append(request.url)

    def end(self):
        """Close the pages, and return their scripts' errors and any requested URL outside the console."""
        for context in self._browser.contexts:
            context.close()
        faults, self._faults = self._faults, []
        return faults


def expect_connection(page, text):
    expect(page.locator("#connection")).to_have_text(re.compile(f"^{text}"))


def section(page, title):
    return page.locator(f':is(.ll-page, .ll-beside) > [data-key="{title}"]')


def follow(within, name):
    within.get_by_role("link", name=name, exact=True).click()


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def submit(system, **job):
    return system.api.post("jobs", json={"html": "<h1>Hello</h1>", **job}).raise_for_status().json()["id"]


def faults_of(page):
    """Return axe's serious accessibility violations, and "too wide" if the page scrolls sideways."""
    violations = Axe().run(page).response["violations"]
    faults = [
        (violation["id"], violation["nodes"][0]["html"])
        for violation in violations
        if violation["impact"] in ("serious", "critical")
    ]
    return faults + ["too wide"] * page.evaluate("document.documentElement.scrollWidth > innerWidth")

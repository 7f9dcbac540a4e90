"""Accessibility of the main pages in a real browser: offline, by keyboard, on a phone, and checked by axe."""

from asgiref.sync import async_to_sync
from axe_playwright_python.async_playwright import Axe
from playwright.async_api import expect

from apps.console.components import cells
from apps.core.failures import ErrorKind, Failure
from apps.fleet.models import Host
from apps.jobs.models import Job
from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.outcome import Capture
from tests.apps.console.browser_support import open_browser_page
from tests.apps.console.incident_records import add_alert, add_incident
from tests.apps.console.support import run_job
from tests.support.factories.records import add_group, add_host, submit
from tests.support.factories.rollouts import picture

PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1400, "height": 900}


async def find_accessibility_faults(page):
    violations = (await Axe().run(page)).response["violations"]
    faults = [
        (rule["id"], rule["nodes"][0]["html"]) for rule in violations if rule["impact"] in ("serious", "critical")
    ]
    return faults + ["too wide"] * await page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_the_main_pages_are_accessible(console, host, chromium_path):
    group = add_group(host)
    outcome = {
        "failure": Failure(ErrorKind.TIMEOUT, "timeout", "It waited for " + "x" * 200),
        "captures": [Capture("page.png", "image/png", picture()), Capture("page.html", "text/html", b"<p>" * 900)],
        "timings_ms": {"context": 12, "navigation": 1500},
    }
    failed = run_job(group, outcome=outcome)
    submit()
    claim_job(group)
    add_alert(submit().workload_class)
    add_incident(add_host("a-long-name-" * 5 + "1"), state="held")
    urls = [
        "/admin/",
        cells.url(Host, "map"),
        cells.url(Job),
        cells.object_url(failed),
        cells.object_url(failed, "tried"),
    ]

    async def check():
        async with open_browser_page(console, chromium_path) as page:
            for url in urls:
                await page.goto(url)
                for theme, size in (("light", PHONE), ("dark", DESKTOP)):
                    await page.set_viewport_size(size)
                    await page.evaluate("theme => document.documentElement.className = theme", theme)
                    assert await find_accessibility_faults(page) == [], (url, theme)
            await _check_keyboard_navigation(page)

    async_to_sync(check)()


async def _check_keyboard_navigation(page):
    await page.set_viewport_size(PHONE)
    await page.goto("/admin/")
    for keys, name in (
        (["Tab"], "Skip to the content"),
        (["Tab", "Tab"], "Menu"),
        (["Enter", "Tab"], "Overview"),
        (["Tab"] * 7 + ["Enter", "Tab"], "Measurements"),
    ):
        for key in keys:
            await page.keyboard.press(key)
        await expect(page.locator(":focus")).to_have_accessible_name(name)

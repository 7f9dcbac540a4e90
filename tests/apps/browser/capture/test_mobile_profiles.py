"""Profiles with `mobile` and `touch`: what pages see of them, compared with plain Playwright, and their captures."""

import json
from dataclasses import replace

import pytest
from playwright.async_api import async_playwright

from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.support import evaluate, eventually, result

ANDROID = "Mozilla/5.0 (Linux; Android 14; Pixel 8) AppleWebKit/537.36 Chrome/150.0.0.0 Mobile Safari/537.36"
PHONE = DeviceProfile(width=390, height=844, user_agent=ANDROID, mobile=True, touch=True)
META = '<!doctype html><meta name=viewport content="width=device-width, initial-scale=1">'
REPORT = """<body><script>addEventListener("load", () => requestAnimationFrame(async () => {
  const queries = ["hover: none", "any-hover: none", "pointer: coarse", "any-pointer: fine", "orientation: portrait"];
  const seen = [
    document.documentElement.clientWidth, screen.width, screen.height, screen.orientation.type, screen.orientation.angle,
    navigator.maxTouchPoints, "ontouchstart" in window, window === top && typeof orientation, navigator.userAgent,
    navigator.userAgentData.mobile, navigator.userAgentData.platform,
    ...queries.map(query => `${query} ${matchMedia(`(${query})`).matches}`),
  ];
  await fetch(`/seen${location.pathname}`, {method: "POST", body: JSON.stringify(seen)});
}))</script>"""


@pytest.fixture(scope="module")
def chromium_path(each_build):
    return each_build


@pytest.fixture(scope="module")
async def plain_browser(chromium_path):
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium_path, args=["--site-per-process"]) as browser,
    ):
        yield browser


def take_reports(site):
    reports = {
        visit.path: [*json.loads(visit.body), visit.headers["Sec-CH-UA-Mobile"]]
        for visit in site.visits
        if visit.path.startswith("/seen/")
    }
    site.visits.clear()
    return reports


@pytest.mark.parametrize(
    "device",
    [PHONE, replace(PHONE, width=844, height=390, touch=False), DeviceProfile(touch=True)],
    ids=["phone", "landscape without touch", "desktop with touch"],
)
@pytest.mark.parametrize("steps", [[], [evaluate("0")]], ids=["direct", "with Playwright"])
async def test_pages_frames_and_popups_see_what_they_see_under_playwright(job, site, plain_browser, device, steps):
    other = f"localhost:{site.server_port}"
    site.add("/frame", META + REPORT)
    site.add("/popup", "<!doctype html>" + REPORT)
    site.add(
        "/page",
        f"{META}{REPORT}<iframe src={site.url('/frame')}></iframe><script>open('{site.url('/popup')}')</script>",
    )
    first = f"<script>location = 'http://{other}/page'</script>"
    site.add("/count", lambda _: str(sum(visit.path.startswith("/seen/") for visit in site.visits)))
    all_reported = {"script": "fetch('/count').then(response => response.json()).then(count => count === 3)"}
    route = RouteRules(allow_private=(site.address, other))
    result(await job(first, device=device, route=route, steps=steps, wait_for=all_reported, output="content"))
    ours = take_reports(site)
    async with await plain_browser.new_context(
        viewport={"width": device.width, "height": device.height},
        user_agent=device.user_agent or None,
        locale=device.locale,
        is_mobile=device.mobile,
        has_touch=device.touch,
    ) as context:
        await (await context.new_page()).goto(site.url(), wait_until="commit")
        await eventually(lambda: sum(visit.path.startswith("/seen/") for visit in site.visits) == 3)
    assert ours == take_reports(site)

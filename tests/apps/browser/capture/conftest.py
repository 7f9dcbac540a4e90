import pytest
from playwright.async_api import async_playwright

from apps.egress.route_rules import RouteRules


@pytest.fixture
def other_site(site):
    """Return a function that serves a page as another site, and the route that allows both sites."""

    def add(path, page):
        return site.add(path, page).replace("127.0.0.1", "localhost")

    return add, RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))


@pytest.fixture(scope="module")
async def plain_browser(chromium_path):
    """With site isolation, which Loadline always has. Chromium draws an isolated frame at a scale of 1."""
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium_path, args=["--site-per-process"]) as browser,
    ):
        yield browser

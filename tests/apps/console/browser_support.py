"""Open console pages in a real browser, served from inside the test's transaction."""

from contextlib import asynccontextmanager

from asgiref.sync import sync_to_async
from playwright.async_api import async_playwright

ORIGIN = "http://localhost"


@asynccontextmanager
async def open_browser_page(console, chromium_path):
    """Yield a Playwright page without live updates. Use `async_to_sync`, which runs the views on the test's thread."""

    def fetch(url):
        response = console.get(url)
        return {"status": response.status_code, "content_type": response["Content-Type"], "body": response.getvalue()}

    async def serve(route):
        url = route.request.url
        if not url.startswith(f"{ORIGIN}/"):
            faults.append(url)
            await route.abort()
        elif url.endswith("/live.js"):
            await route.fulfill(body="")
        else:
            await route.fulfill(**await sync_to_async(fetch)(url.removeprefix(ORIGIN)))

    faults = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium_path)
        page = await browser.new_page(base_url=ORIGIN, viewport={"width": 1400, "height": 900})
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        await page.route("**/*", serve)
        yield page
        await page.unroute_all(behavior="wait")
    assert not faults

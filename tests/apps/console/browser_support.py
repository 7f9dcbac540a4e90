"""Pages in a real browser, served from inside the test's transaction."""

from contextlib import asynccontextmanager

from asgiref.sync import sync_to_async
from playwright.async_api import async_playwright

ORIGIN = "http://localhost"


@asynccontextmanager
async def open_browser_page(console, chromium_path):
    """Call it under `async_to_sync`, which runs the views on the test's own thread. Nothing is live here."""

    def fetch(address):
        response = console.get(address)
        return {"status": response.status_code, "content_type": response["Content-Type"], "body": response.getvalue()}

    async def serve(route):
        address = route.request.url
        if not address.startswith(f"{ORIGIN}/"):
            faults.append(address)
            await route.abort()
        elif address.endswith("/live.js"):
            await route.fulfill(body="")
        else:
            await route.fulfill(**await sync_to_async(fetch)(address.removeprefix(ORIGIN)))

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

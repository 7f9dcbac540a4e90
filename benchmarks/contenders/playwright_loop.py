"""A plain Playwright script: a fresh context for each job, in one `warm` browser or in a new browser for `each` job.

The mode `steps` is like `warm`, but submits the booking form before the screenshot.
"""

import asyncio
import json
import sys
from functools import partial

from playwright.async_api import Browser, ViewportSize, async_playwright, expect
from playwright.async_api import Error as PlaywrightError

from benchmarks.support import pages
from benchmarks.support.closed_loop import closed_loop

_VIEWPORT = ViewportSize(width=1280, height=720)


async def _screenshot(browser: Browser, url: str) -> bool:
    try:
        async with await browser.new_context(viewport=_VIEWPORT) as context:
            page = await context.new_page()
            await page.goto(url)
            return bool(await page.screenshot())
    except PlaywrightError:
        return False


async def _steps(browser: Browser, url: str) -> bool:
    """Do the same steps as the job in `benchmarks.speed`, and return true if they extract the expected text."""
    try:
        async with await browser.new_context(viewport=_VIEWPORT) as context:
            page = await context.new_page()
            await page.goto(url)
            await page.locator("#cargo").fill(pages.CARGO)
            await page.locator("#port").select_option(pages.PORT)
            await page.locator("#book").click()
            await page.wait_for_load_state()  # as Loadline does after a step that navigates
            await expect(page.locator("h1")).to_contain_text("confirmed")
            summary = await page.locator("#summary").inner_text()
            return bool(await page.screenshot()) and summary == pages.BOOKING_SUMMARY
    except (PlaywrightError, AssertionError):
        return False


async def main(mode: str, executable: str, sandboxed: str) -> None:
    async with async_playwright() as playwright:
        launch = partial(playwright.chromium.launch, executable_path=executable, chromium_sandbox=json.loads(sandboxed))

        async def in_its_own(url: str) -> bool:
            async with await launch() as browser:
                return await _screenshot(browser, url)

        job = in_its_own if mode == "each" else partial(_steps if mode == "steps" else _screenshot, await launch())
        while line := await asyncio.to_thread(sys.stdin.readline):
            order = json.loads(line)
            batch = await closed_loop(partial(job, order.pop("url")), **order)
            print(json.dumps(batch._asdict()), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

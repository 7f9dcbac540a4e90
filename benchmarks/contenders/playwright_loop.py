"""A plain Playwright script: a fresh context for each job, in one `warm` browser or in a new browser for `each` job."""

import asyncio
import json
import sys
from functools import partial

from playwright.async_api import Browser, async_playwright
from playwright.async_api import Error as PlaywrightError

from benchmarks.support.closed_loop import closed_loop


async def _screenshot(browser: Browser, url: str) -> bool:
    try:
        async with await browser.new_context(viewport={"width": 1280, "height": 720}) as context:
            page = await context.new_page()
            await page.goto(url)
            return bool(await page.screenshot())
    except PlaywrightError:
        return False


async def main(mode: str, executable: str, sandboxed: str) -> None:
    async with async_playwright() as playwright:
        launch = partial(playwright.chromium.launch, executable_path=executable, chromium_sandbox=json.loads(sandboxed))

        async def in_its_own(url: str) -> bool:
            async with await launch() as browser:
                return await _screenshot(browser, url)

        job = partial(_screenshot, await launch()) if mode == "warm" else in_its_own
        while line := await asyncio.to_thread(sys.stdin.readline):
            order = json.loads(line)
            batch = await closed_loop(partial(job, order.pop("url")), **order)
            print(json.dumps(batch._asdict()), flush=True)


asyncio.run(main(*sys.argv[1:]))

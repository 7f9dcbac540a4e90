"""A plain Playwright script. Its mode says what each job gets.

`bare_loop`        a fresh context in one browser
`tab_per_job`      a new tab in one context, as in Gotenberg
`reused_tab`       a tab that earlier jobs have used, with nothing cleared. There is one for each job that runs at once
`browser_per_job`  a new browser
`steps`            a fresh context, in which it submits the booking form before the screenshot
"""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from functools import partial

from playwright.async_api import Browser, BrowserContext, Page, ViewportSize, async_playwright, expect
from playwright.async_api import Error as PlaywrightError

from benchmarks.support import pages
from benchmarks.support.closed_loop import closed_loop

_VIEWPORT = ViewportSize(width=1280, height=720)
_Launch = Callable[[], Awaitable[Browser]]
_Job = Callable[[str, str], Awaitable[bool]]


async def _capture(page: Page, url: str, output: str) -> bool:
    await page.goto(url)
    return bool(await (page.pdf(format="A4", print_background=True) if output == "pdf" else page.screenshot()))


async def _in_fresh_context(browser: Browser, url: str, output: str) -> bool:
    async with await browser.new_context(viewport=_VIEWPORT) as context:
        return await _capture(await context.new_page(), url, output)


async def _in_new_tab(context: BrowserContext, url: str, output: str) -> bool:
    async with await context.new_page() as page:
        return await _capture(page, url, output)


async def _in_reused_tab(context: BrowserContext, idle: list[Page], url: str, output: str) -> bool:
    page = idle.pop() if idle else await context.new_page()
    captured = await _capture(page, url, output)
    idle.append(page)
    return captured


async def _in_new_browser(launch: _Launch, url: str, output: str) -> bool:
    async with await launch() as browser:
        return await _in_fresh_context(browser, url, output)


async def _steps(browser: Browser, url: str, _output: str) -> bool:
    """Do the same steps as the job in `benchmarks.speed`, and return true if they extract the expected text."""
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


async def _prepare(mode: str, launch: _Launch) -> _Job:
    if mode == "browser_per_job":
        return partial(_in_new_browser, launch)
    browser = await launch()
    if mode in ("bare_loop", "steps"):
        return partial(_steps if mode == "steps" else _in_fresh_context, browser)
    context = await browser.new_context(viewport=_VIEWPORT)
    return partial(_in_new_tab, context) if mode == "tab_per_job" else partial(_in_reused_tab, context, [])


async def _succeeds(job: _Job, url: str, output: str) -> bool:
    try:
        return await job(url, output)
    except (PlaywrightError, AssertionError):
        return False


async def main(mode: str, executable: str, sandboxed: str) -> None:
    async with async_playwright() as playwright:
        launch = partial(playwright.chromium.launch, executable_path=executable, chromium_sandbox=json.loads(sandboxed))
        job = await _prepare(mode, launch)
        while line := await asyncio.to_thread(sys.stdin.readline):
            order = json.loads(line)
            batch = await closed_loop(partial(_succeeds, job, order.pop("url"), order.pop("output")), **order)
            print(json.dumps(batch._asdict()), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

"""A plain Playwright script that captures each page in a fresh context of one warm browser.

For each line of JSON that it reads, with `targets`, `at_once` and `options`, it writes a line with the captures.
"""

import asyncio
import base64
import json
import sys
import time
from typing import Any, Literal

from playwright.async_api import Browser, Page, async_playwright
from playwright.async_api import Error as PlaywrightError


async def _open_and_capture(
    page: Page,
    target: dict[str, Any],
    wait_until: Literal["load", "networkidle"],
    sleep_s: int,
    scroll_script: str | None = None,
) -> bytes:
    await page.goto(target["url"], wait_until=wait_until)
    await asyncio.sleep(sleep_s)
    if scroll_script and target["is_long"]:
        await page.evaluate(scroll_script)
    if target["format"] == "pdf":
        return await page.pdf(format="A4", print_background=True)
    return await page.screenshot(full_page=target["is_long"])


async def _capture(
    browser: Browser, slots: asyncio.Semaphore, target: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    async with slots:
        started, content, error = time.monotonic(), b"", None
        async with await browser.new_context(locale="en-US", timezone_id="UTC") as context:
            try:
                content = await _open_and_capture(await context.new_page(), target, **options)
            except PlaywrightError as failure:
                error = failure.message.splitlines()[0]
            time_s = time.monotonic() - started
    return {"content": base64.b64encode(content).decode(), "time_s": time_s, "error": error}


async def main(executable: str, sandboxed: str) -> None:
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable, chromium_sandbox=json.loads(sandboxed))
        while line := await asyncio.to_thread(sys.stdin.readline):
            order = json.loads(line)
            slots = asyncio.Semaphore(order["at_once"])
            captures = (_capture(browser, slots, target, order["options"]) for target in order["targets"])
            print(json.dumps(await asyncio.gather(*captures)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

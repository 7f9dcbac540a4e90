"""What the control plane costs a job."""

import asyncio
import statistics
from functools import partial
from typing import Any

from playwright.async_api import Browser, async_playwright
from playwright.async_api import Error as PlaywrightError

from apps.browser import builds
from benchmarks import pages
from benchmarks.client import Batch, Client, closed_loop
from tests.support.sites import Site
from tests.support.system import System


def run(rounds: int = 7, jobs: int = 100, at_once: int = 4) -> dict[str, Any]:
    """POST screenshot against a plain Playwright loop on the same browser binary, in alternating rounds."""
    with Site() as site, System() as system:
        system.cli("allow", site.address)
        batches = asyncio.run(_alternate(system, site.add("/table", pages.TABLE), rounds, jobs, at_once))
    rates = {name: [batch.jobs_per_s for batch in its] for name, its in batches.items()}
    ratios = [ours / plain for ours, plain in zip(rates["loadline"], rates["playwright"], strict=True)]
    return {
        **{f"{name}_jobs_per_s": its for name, its in rates.items()},
        "ratio": {"median": statistics.median(ratios), "lowest": min(ratios), "highest": max(ratios)},
        "failures": {name: sum(batch.failures for batch in its) for name, its in batches.items()},
    }


async def _alternate(system: System, url: str, rounds: int, jobs: int, at_once: int) -> dict[str, list[Batch]]:
    async with async_playwright() as playwright, Client(system) as client:
        browser = await playwright.chromium.launch(executable_path=builds.keep(builds.find_browser()).path)
        ways = {"loadline": partial(client.screenshot, url), "playwright": partial(_plain_screenshot, browser, url)}
        for job in ways.values():
            await closed_loop(job, 2 * at_once, at_once)  # to warm up
        batches: dict[str, list[Batch]] = {name: [] for name in ways}
        for number in range(rounds):
            for name in sorted(ways, reverse=bool(number % 2)):
                batches[name].append(await closed_loop(ways[name], jobs, at_once))
        await browser.close()
    return batches


async def _plain_screenshot(browser: Browser, url: str) -> bool:
    try:
        async with await browser.new_context() as context:
            page = await context.new_page()
            await page.goto(url)
            return bool(await page.screenshot())
    except PlaywrightError:
        return False

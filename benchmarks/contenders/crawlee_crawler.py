"""Crawlee with incognito pages. A crawler launches its browser for each batch, so its rate includes one launch."""

import asyncio
import json
import logging
import sys
import time
import uuid

from crawlee import ConcurrencySettings, Request
from crawlee._utils.public_suffix import PUBLIC_SUFFIX_LIST_SNAPSHOT, public_suffix_list
from crawlee.crawlers import PlaywrightCrawler, PlaywrightCrawlingContext
from crawlee.storage_clients import MemoryStorageClient


async def _batch(executable: str, sandboxed: bool, url: str, output: str, jobs: int, at_once: int) -> dict[str, object]:
    taken = []

    async def capture(context: PlaywrightCrawlingContext) -> None:
        page = context.page
        taken.append(
            len(await (page.pdf(format="A4", print_background=True) if output == "pdf" else page.screenshot()))
        )

    crawler = PlaywrightCrawler(
        request_handler=capture,
        storage_client=MemoryStorageClient(),
        configure_logging=False,
        use_incognito_pages=True,
        fingerprint_generator=None,
        max_request_retries=0,
        concurrency_settings=ConcurrencySettings(at_once, at_once, desired_concurrency=at_once),
        browser_launch_options={"executable_path": executable, "chromium_sandbox": sandboxed},
        browser_new_context_options={"viewport": {"width": 1280, "height": 720}},
    )
    began = time.monotonic()
    await crawler.run([Request.from_url(url, unique_key=uuid.uuid4().hex) for _ in range(jobs)])
    return {"jobs_per_s": len(taken) / (time.monotonic() - began), "failures": jobs - len(taken), "times_s": []}


async def main(executable: str, sandboxed: str) -> None:
    logging.disable(logging.WARNING)
    public_suffix_list._download_list = PUBLIC_SUFFIX_LIST_SNAPSHOT.read_text  # nothing may leave the machine
    while line := await asyncio.to_thread(sys.stdin.readline):
        order = json.loads(line)
        del order["pause_s"]
        batch = await _batch(executable, json.loads(sandboxed), **order)
        print(json.dumps(batch), flush=True)


asyncio.run(main(*sys.argv[1:]))

"""Keeps a file that the page downloads."""

import asyncio
import contextlib
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from playwright.async_api import Download

from apps.browser import failures
from apps.browser.bundles import content_type_of
from apps.browser.driver import download_path
from apps.browser.outcome import ErrorKind, JobFailed
from apps.browser.report import Report
from apps.browser.tab import Tab

_POLL_S = 0.05


async def keep(tab: Tab, start: Callable[[], Awaitable[None]], name: str | None, report: Report) -> None:
    tab.watch.next_download = expected = asyncio.get_running_loop().create_future()
    try:
        await start()
        while not expected.done():
            if failure := tab.failure():
                raise JobFailed(failure)
            await asyncio.wait([expected], timeout=_POLL_S)
    finally:
        tab.watch.next_download = None
    download = expected.result()
    data = await _receive(download, report)
    name = name or download.suggested_filename
    report.keep_capture(name, content_type_of(name), data)


async def _receive(download: Download, report: Report) -> bytes:
    path = download_path(download)
    ended = asyncio.ensure_future(download.failure())
    try:
        while not ended.done():
            await asyncio.wait([ended], timeout=_POLL_S)
            report.check_artifact(_size(path) or _size(path.with_suffix(".crdownload")))
    finally:
        ended.cancel()
    if ended.result():
        raise failures.failed("download_failed", f"The download of {download.url} broke off.", ErrorKind.NETWORK)
    return await asyncio.to_thread(_take, path, report.artifact_room + 1)


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except FileNotFoundError:
        return 0


def _take(path: Path, most: int) -> bytes:
    """The browser's user owns the folder, so a link or a pipe found there is not followed with our rights."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode) or found.st_uid != path.parent.stat().st_uid:
            raise OSError(f"{path} is not a file that the browser wrote")
        path.unlink()
        return file.read(min(most, found.st_size))


async def request(tab: Tab, url: str) -> None:
    """Asks for a URL as the page would, and has the browser save the answer even if it could show it."""
    async with _as_attachments(tab) as refusals:
        answer = await tab.session.send("Page.navigate", {"url": url})
    if refusals:
        raise refusals[0]
    if not answer.get("isDownload"):
        if answer.get("errorText", "net::ERR_ABORTED") == "net::ERR_ABORTED":
            raise failures.failed("no_content", f"{url} gave no file, as with status 204.")
        await tab.settle()
        raise JobFailed(tab.watch.failure_of(url, answer["errorText"]))


@contextlib.asynccontextmanager
async def _as_attachments(tab: Tab) -> AsyncIterator[list[JobFailed]]:
    session = await tab.page.context.new_cdp_session(tab.page)
    refusals: list[JobFailed] = []

    def on_paused(event: dict[str, Any]) -> None:
        status, answer = event.get("responseStatusCode", 0), {"requestId": event["requestId"]}
        if event["frameId"] != tab.frame_id or status < 200 or status in range(300, 400):
            tab.watch.spawn(session.send("Fetch.continueRequest", answer))
        elif status >= 400:
            refusals.append(JobFailed(failures.http_error(event["request"]["url"], status)))
            tab.watch.spawn(session.send("Fetch.failRequest", answer | {"errorReason": "Aborted"}))
        else:
            answer |= {"responseCode": status, "responseHeaders": _attached(event["responseHeaders"])}
            tab.watch.spawn(session.send("Fetch.continueResponse", answer))

    session.on("Fetch.requestPaused", on_paused)
    try:
        await session.send("Fetch.enable", {"patterns": [{"resourceType": "Document", "requestStage": "Response"}]})
        yield refusals
    finally:
        tab.watch.spawn(session.detach())


def _attached(headers: list[dict[str, str]]) -> list[dict[str, str]]:
    name = "content-disposition"
    given = next((header["value"] for header in headers if header["name"].lower() == name), "")
    others = [header for header in headers if header["name"].lower() != name]
    return [*others, {"name": name, "value": "attachment;" + given.removeprefix("inline").removeprefix("attachment")}]

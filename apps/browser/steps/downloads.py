"""Keeps a file that the page downloads."""

import asyncio
import contextlib
import os
import shutil
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from playwright.async_api import Download, Frame, Request, Response
from playwright.async_api import Error as PlaywrightError

from apps.browser import failures
from apps.browser.chromium.driver import get_download_path
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.asset_server import ORIGIN, Assets, guess_content_type, missing_asset_failure
from apps.browser.page.tab import Tab
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.egress.route_rules import parse_url
from apps.jobspec import steps
from apps.jobspec.artifact_files import ArtifactContent, take_content
from apps.jobspec.attempt import MB, AttemptSpec
from apps.machine import host_faults

_POLL_S = 0.05
_MAX_GROWTH_BYTES = 128 * MB
"""The most that a download is taken to grow between two polls."""
# The browser fetches a link that has `download` out of sight: with no status, no asset and none of the job's headers.
_CATCH_LINK = """() => {
  const caught = {}, ended = new AbortController();
  caught.stop = () => ended.abort();
  window.navigation?.addEventListener?.("navigate", event => {
    if (event.downloadRequest === null || !event.destination.url.startsWith("http")) return;
    event.preventDefault();
    caught.link ??= [event.destination.url, event.downloadRequest];
  }, {signal: ended.signal});
  return caught;
}"""


async def save_download(
    tab: Tab,
    frame: Frame,
    click: Callable[[], Awaitable[None]] | None,
    step: steps.Download,
    order: AttemptSpec,
    report: OutcomeBuilder,
) -> None:
    tab.watch.next_download = expected = asyncio.get_running_loop().create_future()
    try:
        url, name = await _click_and_catch_link(tab, frame, click, expected) if click else (step.url or "", "")
        if url.startswith(ORIGIN) and order.bundle:
            if not (found := Assets(order.bundle).find(url)):
                raise JobFailed(missing_asset_failure(url))
            name = step.name or name or unquote(urlsplit(url).path).rpartition("/")[2]
            report.add_capture(name, guess_content_type(name), found[1])
            return
        if url:
            await _request_download(tab, url, frame.url if click else "", name)
        download = await expected
    finally:
        tab.watch.next_download = None
    data = await _receive(download, report)
    name = step.name or download.suggested_filename
    report.add_capture(name, guess_content_type(name), data)


async def _click_and_catch_link(
    tab: Tab, frame: Frame, click: Callable[[], Awaitable[None]], expected: asyncio.Future[Download]
) -> tuple[str, str]:
    """Clicks. Returns the URL and name of a link that is ours to fetch, or neither once a download has begun."""
    caught = await frame.evaluate_handle(_CATCH_LINK)
    try:
        with _collect_failures(tab, frame) as refusals:
            await click()
            while not expected.done():
                if failure := tab.failure() or next(iter(refusals), None):
                    raise JobFailed(failure)
                # A page can put anything there, and it may have been left.
                with contextlib.suppress(PlaywrightError, ValueError, TypeError):
                    url, name = await caught.evaluate("it => it.link")
                    return parse_url(str(url)), str(name)
                await asyncio.wait([expected], timeout=_POLL_S)
    finally:
        tab.watch.spawn(caught.evaluate("it => it.stop()"))
    return "", ""


@contextlib.contextmanager
def _collect_failures(tab: Tab, frame: Frame) -> Iterator[list[Failure]]:
    """What goes wrong with the document of the frame that was clicked in, or of a new window."""
    context, refusals = tab.page.context, list[Failure]()
    others = {it for page in context.pages for it in page.frames if it is not frame}

    def is_ours(request: Request) -> bool:
        with contextlib.suppress(PlaywrightError):  # a new window's first request has no frame yet
            if request.frame in others or (request.frame is not frame and request.frame.parent_frame):
                return False
        return request.resource_type == "document"

    def on_response(response: Response) -> None:
        if response.status >= 400 and is_ours(response.request):
            refusals.append(failures.http_error(response.url, response.status))

    def on_failed(request: Request) -> None:
        if request.failure != "net::ERR_ABORTED" and is_ours(request):  # as one that becomes a download is
            refusals.append(tab.watch.get_load_failure(request.url, request.failure or ""))

    context.on("response", on_response)
    context.on("requestfailed", on_failed)
    try:
        yield refusals
    finally:
        context.remove_listener("response", on_response)
        context.remove_listener("requestfailed", on_failed)


async def _receive(download: Download, report: OutcomeBuilder) -> ArtifactContent:
    path, size = get_download_path(download), 0
    ended = asyncio.ensure_future(download.failure())
    try:
        while not ended.done():
            await asyncio.wait([ended], timeout=_POLL_S)
            size = max(size, _get_size(path) or _get_size(path.with_suffix(".crdownload")))
            report.check_artifact_size(size)
    finally:
        ended.cancel()
    if ended.result():
        # Chromium does not say why a download failed, and has removed the part that it had written.
        if shutil.disk_usage(path.parent).free < size + _MAX_GROWTH_BYTES:
            raise JobFailed(host_faults.DISK_FULL)
        raise failures.job_failed("download_failed", f"The download of {download.url} broke off.", ErrorKind.NETWORK)
    return await asyncio.to_thread(_take_file, path)


def _get_size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except FileNotFoundError:
        return 0


def _take_file(path: Path) -> ArtifactContent:
    """The browser's user owns the folder, so a link or a pipe found there is not followed with our rights."""
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb"))
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode) or found.st_uid != path.parent.stat().st_uid:
            raise OSError(f"{path} is not a file that the browser wrote")
        path.unlink()
        on_error.pop_all()
    return take_content(file, found.st_size)


async def _request_download(tab: Tab, url: str, referrer: str = "", name: str = "") -> None:
    """Asks for a URL as the page would, and has the browser save the answer even if it could show it."""
    async with _force_attachments(tab, name) as refusals:
        answer = await tab.session.send("Page.navigate", {"url": url, "referrer": referrer})
    if refusals:
        raise refusals[0]
    if not answer.get("isDownload"):
        if answer.get("errorText", "net::ERR_ABORTED") == "net::ERR_ABORTED":
            raise failures.job_failed("no_content", f"{url} gave no file, as with status 204.")
        await tab.settle()
        raise JobFailed(tab.watch.get_load_failure(url, answer["errorText"]))


@contextlib.asynccontextmanager
async def _force_attachments(tab: Tab, name: str) -> AsyncIterator[list[JobFailed]]:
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
            answer |= {
                "responseCode": status,
                "responseHeaders": _with_attachment_header(event["responseHeaders"], name),
            }
            tab.watch.spawn(session.send("Fetch.continueResponse", answer))

    session.on("Fetch.requestPaused", on_paused)
    try:
        await session.send("Fetch.enable", {"patterns": [{"resourceType": "Document", "requestStage": "Response"}]})
        yield refusals
    finally:
        tab.watch.spawn(session.detach())


def _with_attachment_header(headers: list[dict[str, str]], file_name: str) -> list[dict[str, str]]:
    """The site's name for the file wins over the link's, as it does in a browser."""
    name = "content-disposition"
    given = next((header["value"] for header in headers if header["name"].lower() == name), "")
    if file_name and "filename" not in given.lower():
        given = f"filename*=UTF-8''{quote(file_name, safe='', errors='replace')}"
    others = [header for header in headers if header["name"].lower() != name]
    return [*others, {"name": name, "value": "attachment;" + given.removeprefix("inline").removeprefix("attachment")}]

"""The `download` step, which saves a file as an artifact."""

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
from apps.browser.page.network_monitor import get_frame
from apps.browser.page.tab import Tab
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.core.units import MB
from apps.egress.url_parsing import parse_url
from apps.jobspec import steps
from apps.jobspec.artifact_files import ArtifactContent, take_content
from apps.jobspec.attempt import AttemptSpec
from apps.machine import host_faults

_POLL_S = 0.05
_MAX_GROWTH_BYTES = 128 * MB
"""The most that a download is assumed to grow between two polls."""
# Chromium fetches a link with a `download` attribute without interception, so it would have no status, assets or job
# headers. This script catches the link, so that we can request it ourselves.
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
    spec: AttemptSpec,
    builder: OutcomeBuilder,
) -> None:
    tab.monitor.next_download = expected = asyncio.get_running_loop().create_future()
    try:
        url, name = await _click_and_catch_link(tab, frame, click, expected) if click else (step.url or "", "")
        if url.startswith(ORIGIN) and spec.bundle:
            if not (asset := Assets(spec.bundle).find(url)):
                raise JobFailed(missing_asset_failure(url))
            name = step.name or name or unquote(urlsplit(url).path).rpartition("/")[2]
            builder.add_capture(name, guess_content_type(name), asset[1])
            return
        if url:
            await _request_download(tab, url, frame.url if click else "", name)
        download = await expected
    finally:
        tab.monitor.next_download = None
    data = await _receive(download, builder)
    name = step.name or download.suggested_filename
    builder.add_capture(name, guess_content_type(name), data)


async def _click_and_catch_link(
    tab: Tab, frame: Frame, click: Callable[[], Awaitable[None]], expected: asyncio.Future[Download]
) -> tuple[str, str]:
    """Click, and return the URL and file name of a caught link, or two empty strings if a download began."""
    caught = await frame.evaluate_handle(_CATCH_LINK)
    try:
        with _collect_failures(tab, frame) as load_failures:
            await click()
            while not expected.done():
                if failure := tab.failure() or next(iter(load_failures), None):
                    raise JobFailed(failure)
                # The page can put any value there, and may have navigated away.
                with contextlib.suppress(PlaywrightError, ValueError, TypeError):
                    url, name = await caught.evaluate("caught => caught.link")
                    return parse_url(str(url)), str(name)
                await asyncio.wait([expected], timeout=_POLL_S)
    finally:
        tab.monitor.spawn(caught.evaluate("caught => caught.stop()"))
    return "", ""


@contextlib.contextmanager
def _collect_failures(tab: Tab, frame: Frame) -> Iterator[list[Failure]]:
    """Collect the failures of document requests in the clicked frame or in a new window."""
    context, collected = tab.page.context, list[Failure]()
    others = {other for page in context.pages for other in page.frames if other is not frame}

    def is_ours(request: Request) -> bool:
        source = get_frame(request)
        if source and (source in others or (source is not frame and source.parent_frame)):
            return False
        return request.resource_type == "document"

    def on_response(response: Response) -> None:
        if response.status >= 400 and is_ours(response.request):
            collected.append(failures.http_error(response.url, response.status))

    def on_failed(request: Request) -> None:
        if request.failure != "net::ERR_ABORTED" and is_ours(request):  # a request that becomes a download is aborted
            collected.append(tab.monitor.get_load_failure(request.url, request.failure or ""))

    context.on("response", on_response)
    context.on("requestfailed", on_failed)
    try:
        yield collected
    finally:
        context.remove_listener("response", on_response)
        context.remove_listener("requestfailed", on_failed)


async def _receive(download: Download, builder: OutcomeBuilder) -> ArtifactContent:
    path, size = get_download_path(download), 0
    ended = asyncio.ensure_future(download.failure())
    try:
        while not ended.done():
            await asyncio.wait([ended], timeout=_POLL_S)
            size = max(size, _get_size(path) or _get_size(path.with_suffix(".crdownload")))
            builder.check_artifact_size(size)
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
    """Open and unlink a downloaded file. The browser's user owns the folder, so a symlink or a pipe is refused."""
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb"))
        info = os.fstat(file.fileno())
        if not stat.S_ISREG(info.st_mode) or info.st_uid != path.parent.stat().st_uid:
            raise OSError(f"{path} is not a file that the browser wrote")
        path.unlink()
        on_error.pop_all()
    return take_content(file, info.st_size)


async def _request_download(tab: Tab, url: str, referrer: str = "", name: str = "") -> None:
    """Request a URL as the page would, and make the browser download the response even if it could display it."""
    async with _force_attachments(tab, name) as errors:
        response = await tab.session.send("Page.navigate", {"url": url, "referrer": referrer})
    if errors:
        raise errors[0]
    if not response.get("isDownload"):
        if response.get("errorText", "net::ERR_ABORTED") == "net::ERR_ABORTED":
            raise failures.job_failed("no_content", f"{url} gave no file, as with status 204.")
        await tab.settle()
        raise JobFailed(tab.monitor.get_load_failure(url, response["errorText"]))


@contextlib.asynccontextmanager
async def _force_attachments(tab: Tab, name: str) -> AsyncIterator[list[JobFailed]]:
    session = await tab.page.context.new_cdp_session(tab.page)
    errors: list[JobFailed] = []

    def on_paused(event: dict[str, Any]) -> None:
        status, params = event.get("responseStatusCode", 0), {"requestId": event["requestId"]}
        if event["frameId"] != tab.frame_id or status < 200 or status in range(300, 400):
            tab.monitor.spawn(session.send("Fetch.continueRequest", params))
        elif status >= 400:
            errors.append(JobFailed(failures.http_error(event["request"]["url"], status)))
            tab.monitor.spawn(session.send("Fetch.failRequest", params | {"errorReason": "Aborted"}))
        else:
            headers = _with_attachment_header(event["responseHeaders"], name)
            params |= {"responseCode": status, "responseHeaders": headers}
            tab.monitor.spawn(session.send("Fetch.continueResponse", params))

    session.on("Fetch.requestPaused", on_paused)
    try:
        await session.send("Fetch.enable", {"patterns": [{"resourceType": "Document", "requestStage": "Response"}]})
        yield errors
    finally:
        tab.monitor.spawn(session.detach())


def _with_attachment_header(headers: list[dict[str, str]], file_name: str) -> list[dict[str, str]]:
    """Add `Content-Disposition: attachment`. The site's file name overrides the link's, as in a browser."""
    name = "content-disposition"
    value = next((header["value"] for header in headers if header["name"].lower() == name), "")
    if file_name and "filename" not in value.lower():
        value = f"filename*=UTF-8''{quote(file_name, safe='', errors='replace')}"
    others = [header for header in headers if header["name"].lower() != name]
    return [*others, {"name": name, "value": "attachment;" + value.removeprefix("inline").removeprefix("attachment")}]

"""The `download` step, which saves a file as an artifact."""

import asyncio
import contextlib
import os
import shutil
import stat
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from playwright.async_api import Frame

from apps.browser import failures
from apps.browser.capture.adjustments.overrides import in_frames
from apps.browser.cdp.download import Download
from apps.browser.cdp.network import ABORTED, Request
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.asset_server import ORIGIN, Assets, guess_content_type, missing_asset_failure
from apps.browser.page.interception import InterceptionRule, PausedRequest
from apps.browser.page.tab import Tab
from apps.browser.page.tabs import Tabs
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.core.units import MB
from apps.egress.url_parsing import parse_url
from apps.jobspec import steps
from apps.jobspec.artifact_files import ArtifactContent, take_content
from apps.jobspec.attempt import AttemptSpec
from apps.machine import host_faults

Click = Callable[[], Awaitable[None]]

_POLL_S = 0.05
_MAX_GROWTH_BYTES = 128 * MB
"""The most that a download is assumed to grow between two polls."""
# Chromium fetches a link with a `download` attribute without interception, so it would have no status, assets or job
# headers. This script catches the link, so that we can request it ourselves. It runs in the isolated world, since with
# `javascript: false` no listener in the page's own world is called.
_CATCH_LINK = """() => {
  const caught = globalThis.caught = {}, ended = new AbortController();
  caught.stop = () => ended.abort();
  window.navigation?.addEventListener?.("navigate", event => {
    if (event.downloadRequest === null || !event.destination.url.startsWith("http")) return;
    event.preventDefault();
    caught.link ??= [event.destination.url, event.downloadRequest];
  }, {signal: ended.signal});
}"""


class DownloadStep:
    def __init__(self, tabs: Tabs, tab: Tab, spec: AttemptSpec, builder: OutcomeBuilder) -> None:
        self._tabs, self._tab, self._spec, self._builder = tabs, tab, spec, builder
        self._began: asyncio.Future[Download] = asyncio.get_running_loop().create_future()

    async def run(self, step: steps.Download, frame: Frame, click: Click | None) -> None:
        self._tabs.page_monitor.next_download = self._began
        try:
            url, name = await self._click_and_catch_link(frame, click) if click else (step.url or "", "")
            if url.startswith(ORIGIN) and self._spec.bundle:
                if not (asset := Assets(self._spec.bundle).find(url)):
                    raise JobFailed(missing_asset_failure(url))
                name = step.name or name or unquote(urlsplit(url).path).rpartition("/")[2]
                self._builder.add_capture(name, guess_content_type(name), asset[1])
                return
            if url:
                await self._request_download(url, frame.url if click else "", name)
            download = await self._began
        finally:
            self._tabs.page_monitor.next_download = None
        data = await self._receive(download)
        name = step.name or download.suggested_filename
        self._builder.add_capture(name, guess_content_type(name), data)

    async def _click_and_catch_link(self, frame: Frame, click: Click) -> tuple[str, str]:
        """Click, and return the URL and file name of a caught link, or two empty strings if a download began."""
        url = frame.url
        call_in_clicked_frame = partial(in_frames, self._tab, is_wanted=lambda own: own.url == url)
        await call_in_clicked_frame(lambda own: own.call(_CATCH_LINK))
        try:
            with self._collect_failed_requests(frame.url) as failed:
                await click()
                while not self._began.done():
                    if self._get_failure(failed):
                        await self._tab.monitor.wait_for_certificates()
                    if failure := self._get_failure(failed):
                        raise JobFailed(failure)
                    with contextlib.suppress(failures.BrowserError, ValueError):  # the page may have navigated away
                        links = await call_in_clicked_frame(lambda own: own.call("() => globalThis.caught?.link"))
                        if link := next(filter(None, links.values()), None):
                            return parse_url(link[0]), link[1]
                    await asyncio.wait([self._began], timeout=_POLL_S)
        finally:
            self._tab.monitor.spawn(call_in_clicked_frame(lambda own: own.call("() => globalThis.caught?.stop()")))
        return "", ""

    def _get_failure(self, failed: list[Request]) -> Failure | None:
        if (failure := self._tab.failure()) or not failed:
            return failure
        if (request := failed[0]).status >= 400:
            return failures.http_error(request.url, request.status)
        return self._tab.monitor.get_load_failure(request.url, request.error)

    @contextlib.contextmanager
    def _collect_failed_requests(self, frame_url: str) -> Iterator[list[Request]]:
        """Collect the document requests that fail in the clicked frame or in a new window."""
        context, collected = self._tabs.context, list[Request]()
        known_pages = set(context.pages)
        clicked_ids = {frame.id for frame in self._tab.page.frames if frame.url == frame_url}

        def is_ours(request: Request) -> bool:
            is_in_new_window = request.is_main_document and request.page not in known_pages
            return is_in_new_window or (request.resource_type == "document" and request.frame_id in clicked_ids)

        def on_response(request: Request) -> None:
            if request.status >= 400 and is_ours(request):
                collected.append(request)

        def on_failed(request: Request) -> None:
            if request.error != ABORTED and is_ours(request):  # a request that becomes a download is aborted
                collected.append(request)

        context.on("response", on_response)
        context.on("requestfailed", on_failed)
        try:
            yield collected
        finally:
            context.off("response", on_response)
            context.off("requestfailed", on_failed)

    async def _request_download(self, url: str, referrer: str, name: str) -> None:
        """Request a URL as the page would, and make the browser download the response even if it could display it."""
        tab, errors = self._tab, list[Failure]()
        url = await tab.authenticator.take_credentials(url)

        def force_attachment(paused: PausedRequest) -> bool:
            status = paused.event.get("responseStatusCode", 0)
            if not paused.is_navigation_of(tab.page) or status < 200 or status in range(300, 400):
                return False
            if status >= 400:
                errors.append(failures.http_error(paused.url, status))
                paused.fail("Aborted")
            else:
                paused.resume_response(_with_attachment_header(paused.event["responseHeaders"], name))
            return True

        rule = InterceptionRule([{"resourceType": "Document", "requestStage": "Response"}], force_attachment)
        async with self._tabs.interceptor.applying(rule):
            response = await tab.session.send("Page.navigate", {"url": url, "referrer": referrer})
        if errors:
            raise JobFailed(errors[0])
        if not response.get("isDownload"):
            if response.get("errorText", ABORTED) == ABORTED:
                raise failures.job_failed("no_content", f"{url} gave no file, as with status 204.")
            await tab.wait_for_document()
            await tab.monitor.wait_for_certificates()
            raise JobFailed(tab.monitor.get_load_failure(url, response["errorText"]))

    async def _receive(self, download: Download) -> ArtifactContent:
        while not download.ended.is_set():
            async with failures.best_effort(_POLL_S):
                await download.ended.wait()
            self._builder.check_artifact_size(download.get_size())
        if not download.is_complete:
            # Chromium does not say why a download failed, and has removed the part that it had written.
            if shutil.disk_usage(download.path.parent).free < download.received_bytes + _MAX_GROWTH_BYTES:
                raise JobFailed(host_faults.DISK_FULL)
            message = f"The download of {download.url} broke off."
            raise failures.job_failed("download_failed", message, ErrorKind.NETWORK)
        return await asyncio.to_thread(_take_file, download.path)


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


def _with_attachment_header(headers: list[dict[str, str]], file_name: str) -> list[dict[str, str]]:
    """Add `Content-Disposition: attachment`. The site's file name overrides the link's, as in a browser."""
    name = "content-disposition"
    value = next((header["value"] for header in headers if header["name"].lower() == name), "")
    if file_name and "filename" not in value.lower():
        value = f"filename*=UTF-8''{quote(file_name, safe='', errors='replace')}"
    others = [header for header in headers if header["name"].lower() != name]
    return [*others, {"name": name, "value": "attachment;" + value.removeprefix("inline").removeprefix("attachment")}]

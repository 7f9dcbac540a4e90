"""Monitors a context's windows, dialogs, downloads and logged errors."""

import asyncio
import re
from collections.abc import Iterator

from apps.browser import failures
from apps.browser.cdp import console
from apps.browser.cdp.connection import Command, Params
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.download import Download
from apps.browser.cdp.target import Target
from apps.browser.page.asset_server import ORIGIN, missing_asset_failure
from apps.browser.page.network_monitor import NetworkMonitor
from apps.browser.page.scripts import NO_SCRIPTS_POLICY
from apps.core.units import MB
from apps.jobspec.attempt import AttemptSpec

_UNUSABLE = re.compile("Failed to decode downloaded font|Refused to (apply style|execute script) from")


class PageMonitor:
    def __init__(self, context: BrowserContext, spec: AttemptSpec, monitor: NetworkMonitor) -> None:
        self.next_download: asyncio.Future[Download] | None = None
        """Set by a step that expects a download. Any other download is cancelled."""
        self.is_function_running = False
        """A function gets the page's downloads, and answers the dialogs that the job does not accept."""
        self.own_pages = 0
        """Pages that Loadline has open for itself, which do not count against the job."""
        self._context = context
        self._spec = spec
        self._monitor = monitor

    async def start(self) -> None:
        context, fail_on = self._context, self._spec.work.fail_on
        # A new window does not count until it has a document, since one that starts a download closes at once.
        context.on("page", lambda _: self.check_pages(uncounted=1))
        context.on("framenavigated", lambda _, frame: self.check_pages(uncounted=1 if frame.parent else 0))
        context.on("download", self._on_download)
        context.on("downloadprogress", self._on_download_progress)
        context.on("Page.javascriptDialogOpening", self._on_dialog)
        if self._spec.bundle or "resource_failed" in fail_on:
            context.on("Log.entryAdded", self._on_logged)
            await context.configure_targets(_iter_log_commands)
        if "console_error" in fail_on:
            console.listen(context, self._on_console)
            await context.configure_targets(console.iter_enable_commands)

    def check_pages(self, uncounted: int = 0) -> None:
        if len(self._context.pages) - self.own_pages - uncounted > (limit := self._spec.limits.pages):
            self._monitor.abort(failures.limit_exceeded("pages", limit, "The job has too many pages open").failure)

    def _on_download(self, download: Download, _: Params) -> None:
        if self.next_download and not self.next_download.done():
            self.next_download.set_result(download)
        elif not self.is_function_running:
            download.cancel()
            message = f"The download of {download.url} was cancelled: no step asked for it."
            self._monitor.warn("download_ignored", message)

    def _on_download_progress(self, *_: object) -> None:
        limit, downloads = self._spec.limits.artifacts_mb, self._context.downloads.values()
        if self._spec.function and sum(download.received_bytes for download in downloads) > limit * MB:
            failure = failures.limit_exceeded("artifacts_mb", limit, "The function's downloads are too large").failure
            self._monitor.abort(failure)

    def _on_dialog(self, target: Target, event: Params) -> None:
        answer, is_leaving = self._spec.work.dialogs, event["type"] == "beforeunload"
        if not is_leaving:
            self._monitor.warn("dialog", f"The page's {event['type']} was {answer}ed: {event['message']}")
        if answer == "accept" or not self.is_function_running:
            reply = {"accept": is_leaving or answer == "accept", "promptText": event.get("defaultPrompt", "")}
            target.session.post("Page.handleJavaScriptDialog", reply)

    def _on_logged(self, target: Target, event: Params) -> None:
        """Handle a refused file: URL or an unusable resource, which Chromium reports only in its log."""
        text = event["entry"]["text"]
        _, refused, url = text.partition("Not allowed to load local resource: ")
        if refused and target.type == "page" and target.page and target.page.main_frame.url.startswith(ORIGIN):
            self._monitor.abort(missing_asset_failure(url))
        elif refused or _UNUSABLE.match(text):
            self._monitor.warn("resource_failed", text)

    def _on_console(self, message: console.ConsoleMessage) -> None:
        if not self._spec.work.javascript and NO_SCRIPTS_POLICY in message.text:
            return
        if message.level == "uncaught":
            text = re.sub(r"^\w*Error: ", "", message.text.partition("\n    at ")[0])
            self._monitor.warn("console_error", f"A script of the page threw an error: {text}")
        # Chromium logs every failed request too, and those have a warning of their own.
        elif message.level == "error" and not message.text.startswith("Failed to load resource"):
            self._monitor.warn("console_error", f"The page logged an error: {message.text}")


def _iter_log_commands(target: Target) -> Iterator[Command]:
    if target.has_documents:
        yield "Log.enable", {}

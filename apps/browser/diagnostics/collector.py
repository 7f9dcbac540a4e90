"""What a job asks to have kept, to find out why it behaves as it does. Nothing here may fail the job."""

import json
import time
from pathlib import Path
from typing import Any

from playwright.async_api import BrowserContext, ConsoleMessage, Request, Response, WebError

from apps.browser.diagnostics.traces import Trace
from apps.browser.outcome_builder import DIAGNOSTIC_NAMES, OutcomeBuilder
from apps.browser.page.network_monitor import NetworkMonitor
from apps.jobspec.attempt import MB, AttemptSpec

MAX_LOG_ENTRIES = 1000
MAX_LOG_BYTES = MB
MAX_TEXT_CHARACTERS = 2000

_UNTRUSTED_FIELDS = ("text", "url", "method", "message")
_RESOURCE_TYPES = (
    "document",
    "stylesheet",
    "image",
    "media",
    "font",
    "script",
    "xhr",
    "fetch",
    "eventsource",
    "ping",
    "other",
)


class _JsonLog:
    def __init__(self, report: OutcomeBuilder) -> None:
        self.is_truncated = False
        self._report = report
        self._began = time.monotonic()
        self._lines: list[bytes] = []
        self._room = MAX_LOG_BYTES

    def add(self, at: float | None = None, **fields: Any) -> None:
        if self.is_truncated:
            return
        entry = {"ms": round(((at or time.monotonic()) - self._began) * 1000)} | {
            name: self._report.sanitize(value, MAX_TEXT_CHARACTERS) if name in _UNTRUSTED_FIELDS else value
            for name, value in fields.items()
        }
        line = json.dumps(entry, ensure_ascii=False).encode()
        self._room -= len(line) + len(b",\n")
        self.is_truncated = self._room < len(b"[\n]\n") or len(self._lines) == MAX_LOG_ENTRIES
        if not self.is_truncated:
            self._lines.append(line)

    def save_as(self, name: str) -> None:
        self._report.add_diagnostic(name, "application/json", b"[\n" + b",\n".join(self._lines) + b"\n]\n")
        if self.is_truncated:
            self._report.warn("diagnostics_cut", f"{name} has only the first {len(self._lines)} entries.")


class DiagnosticsCollector:
    def __init__(self, order: AttemptSpec, watch: NetworkMonitor, report: OutcomeBuilder, folder: Path) -> None:
        asked = order.work.diagnostics
        self._watch = watch
        self._console = _JsonLog(report) if "console" in asked else None
        self._requests = _JsonLog(report) if "failed_requests" in asked else None
        self._trace = Trace(folder, report) if "trace" in asked else None
        self._responded: set[Request] = set()

    async def start(self, context: BrowserContext) -> None:
        if self._console:
            context.on("console", self._on_console)
            context.on("weberror", self._on_page_error)
        if self._requests:
            context.on("response", self._on_response)
            context.on("requestfailed", self._on_failed)
            context.on("requestfinished", self._on_finished)
        if self._trace:
            await self._trace.start(context)

    def stop(self) -> None:
        """Before the gate is shut: what fails from then on does so because the job is over."""
        if self._console:
            self._console.save_as(DIAGNOSTIC_NAMES["console"])
        if self._requests:
            for request, at in self._watch.pending(_RESOURCE_TYPES, 0).items():
                if request not in self._responded:
                    self._log_request(request, "unanswered", "It had no answer when the job ended.", at=at)
            self._requests.save_as(DIAGNOSTIC_NAMES["failed_requests"])
        self._console = self._requests = None

    async def save_trace(self, browser_answers: bool) -> None:
        if self._trace:
            await self._trace.save(browser_answers)

    async def clean_up(self) -> None:
        """Once the context has closed, and the driver writes no more for it."""
        if self._trace:
            await self._trace.remove()

    def _on_console(self, message: ConsoleMessage) -> None:
        if self._console and not self._watch.is_logging_in:
            place = message.location
            self._console.add(level=message.type, text=message.text, url=place["url"], line=place["lineNumber"] + 1)

    def _on_page_error(self, event: WebError) -> None:
        if self._console and not self._watch.is_logging_in:
            self._console.add(level="uncaught", text=event.error.stack or event.error.message)

    def _on_response(self, response: Response) -> None:
        self._responded.add(response.request)
        if response.status >= 400:
            self._log_request(response.request, "http_error", f"It answered {response.status}.", response.status)

    def _on_finished(self, request: Request) -> None:
        self._responded.discard(request)

    def _on_failed(self, request: Request) -> None:
        error, was_answered = request.failure or "", request in self._responded
        self._responded.discard(request)
        if error.startswith("net::ERR_BLOCKED_BY_CLIENT"):
            self._log_request(request, "blocked", "The job's `block` names its type.")
        elif not error.startswith("net::ERR_ABORTED"):
            if (failure := self._watch.get_load_failure(request.url, error)).code != "http_error":
                self._log_request(request, failure.code, failure.message)
        elif not was_answered:
            self._log_request(request, "aborted", "The page or the browser gave it up.")

    def _log_request(
        self, request: Request, code: str, message: str, status: int | None = None, at: float | None = None
    ) -> None:
        if self._requests and not self._watch.is_logging_in:
            what = {"method": request.method, "url": request.url, "type": request.resource_type}
            self._requests.add(at, **what, code=code, status=status, message=message)

"""Collects the console log and the failed requests, if a job asks for them. Nothing here may fail the job."""

import json
import time
from typing import Any

from apps.browser.cdp import console
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.network import ABORTED, Request
from apps.browser.outcome_builder import DIAGNOSTIC_NAMES, OutcomeBuilder
from apps.browser.page.network_monitor import RENDERED_TYPES, NetworkMonitor
from apps.core.units import MB
from apps.jobspec.attempt import AttemptSpec

MAX_LOG_ENTRIES = 1000
MAX_LOG_BYTES = MB
MAX_TEXT_CHARACTERS = 2000

_UNTRUSTED_FIELDS = ("text", "url", "method", "message")
_RESOURCE_TYPES = (*RENDERED_TYPES, "media", "script", "xhr", "fetch", "eventsource", "ping", "other")


class _JsonLog:
    def __init__(self, builder: OutcomeBuilder) -> None:
        self.is_truncated = False
        self._builder = builder
        self._began = time.monotonic()
        self._lines: list[bytes] = []
        self._room = MAX_LOG_BYTES

    def add(self, began: float | None = None, **fields: Any) -> None:
        if self.is_truncated:
            return
        entry = {"ms": round(((began or time.monotonic()) - self._began) * 1000)} | {
            name: self._builder.sanitize(value, MAX_TEXT_CHARACTERS) if name in _UNTRUSTED_FIELDS else value
            for name, value in fields.items()
        }
        line = json.dumps(entry, ensure_ascii=False).encode()
        self._room -= len(line) + len(b",\n")
        self.is_truncated = self._room < len(b"[\n]\n") or len(self._lines) == MAX_LOG_ENTRIES
        if not self.is_truncated:
            self._lines.append(line)

    def save_as(self, name: str) -> None:
        self._builder.add_diagnostic(name, "application/json", b"[\n" + b",\n".join(self._lines) + b"\n]\n")
        if self.is_truncated:
            self._builder.warn("diagnostics_cut", f"{name} has only the first {len(self._lines)} entries.")


class DiagnosticsCollector:
    def __init__(self, spec: AttemptSpec, monitor: NetworkMonitor, builder: OutcomeBuilder) -> None:
        requested = spec.work.diagnostics
        self._monitor = monitor
        self._console = _JsonLog(builder) if "console" in requested else None
        self._requests = _JsonLog(builder) if "failed_requests" in requested else None

    async def start(self, context: BrowserContext) -> None:
        if self._requests:
            context.on("response", self._on_response)
            context.on("requestfailed", self._on_failed)
        if self._console:
            console.listen(context, self._on_console)
            await context.configure_targets(console.iter_enable_commands)

    def stop(self) -> None:
        """Save the logs. Call this before the gate is shut, which makes the remaining requests fail."""
        if self._console:
            self._console.save_as(DIAGNOSTIC_NAMES["console"])
        if self._requests:
            for request in self._monitor.pending(_RESOURCE_TYPES, 0):
                if not request.status:
                    self._log_request(
                        request, "unanswered", "It had no answer when the job ended.", began=request.began
                    )
            self._requests.save_as(DIAGNOSTIC_NAMES["failed_requests"])
        self._console = self._requests = None

    def _on_console(self, message: console.ConsoleMessage) -> None:
        if self._console and not self._monitor.is_logging_in:
            place = {} if message.level == "uncaught" else {"url": message.url, "line": message.line}
            self._console.add(None, level=message.level, text=message.text, **place)

    def _on_response(self, request: Request) -> None:
        if request.status >= 400:
            self._log_request(request, "http_error", f"It answered {request.status}.", request.status)

    def _on_failed(self, request: Request) -> None:
        error = request.error
        if error.startswith("net::ERR_BLOCKED_BY_CLIENT"):
            self._log_request(request, "blocked", "The job's `block` names its type.")
        elif not error.startswith(ABORTED):
            if (failure := self._monitor.get_load_failure(request.url, error)).code != "http_error":
                self._log_request(request, failure.code, failure.message)
        elif not request.status:
            self._log_request(request, "aborted", "The page or the browser gave it up.")

    def _log_request(
        self, request: Request, code: str, message: str, status: int | None = None, began: float | None = None
    ) -> None:
        if self._requests and not self._monitor.is_logging_in:
            fields = {"method": request.method, "url": request.url, "type": request.resource_type}
            self._requests.add(began, **fields, code=code, status=status, message=message)

"""Monitors a context's requests, and collects the warnings and the failure that the page causes."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Collection
from typing import Any

from apps.browser import failures
from apps.browser.cdp.connection import Params
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.network import Request
from apps.browser.cdp.page import Page
from apps.browser.cdp.target import Target
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.asset_server import ORIGIN, missing_asset_failure
from apps.browser.page.network_idle import NetworkIdleTracker
from apps.core.failures import ErrorKind, Failure
from apps.egress.gate import Gate
from apps.jobspec.attempt import AttemptSpec
from apps.machine import host_faults

RENDERED_TYPES = ("image", "stylesheet", "font", "document")
"""The types of request that a capture waits for."""

_MAX_DOCUMENTS = 200
_MAX_IMAGES = 2000
_SCHEMES = ("http:", "https:", "ws:", "wss:", "blob:", "data:", "about:")
_IGNORED_ERRORS = ("net::ERR_ABORTED", "net::ERR_BLOCKED_BY_CLIENT")
# Chromium refuses a page more than 2,700 requests in flight, or 256 with `keepalive`, or 512 KB of the URLs and headers
# of those. These thresholds are lower, since some requests finish before the refusal is reported.
_MANY_REQUESTS = 2000
_MANY_FETCHES = 200
_MANY_FETCH_BYTES = 256 * 1024


class NetworkMonitor:
    def __init__(self, spec: AttemptSpec, gate: Gate, builder: OutcomeBuilder) -> None:
        self.aborted: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        """The first failure that ends the job."""
        self.is_logging_in = False
        """While true, the submitter's options do not apply, and the page's activity is not reported to them."""
        self.activity = 0
        """Rises whenever a request that a capture waits for begins or ends."""
        self.idleness = NetworkIdleTracker()
        self._spec = spec
        self._gate = gate
        self._builder = builder
        self._pending: dict[Request, None] = {}
        """The unfinished requests that have not been given up, oldest first."""
        self._websocket_urls: dict[str, str] = {}
        self._statuses: dict[str, int] = {}
        self._errors: dict[str, str] = {}
        self._images: dict[str, bool] = {}
        """The images that were received, and whether each is a submitted asset that has not been checked yet."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._inspections: set[asyncio.Task[None]] = set()
        self._stopped = False
        self._has_exceeded_request_limits = False
        gate.on_host_fault = self.abort

    def start(self, context: BrowserContext) -> None:
        self.idleness.start(context)
        context.on("request", self._on_request)
        context.on("response", self._on_response)
        context.on("requestfinished", self.forget)
        context.on("requestfailed", self._on_failed)
        context.on("Network.webSocketCreated", self._on_websocket)
        context.on("Network.webSocketFrameError", self._on_websocket_error)
        context.on("Network.webSocketClosed", lambda _, event: self._websocket_urls.pop(event["requestId"], None))

    def stop(self) -> None:
        """Stop warning, since requests that fail from now on do so because the job is over."""
        for message in self._gate.denied.values():
            self._builder.warn("denied", message)
        self._stopped = True
        for inspection in self._inspections:
            inspection.cancel()

    def abort(self, failure: Failure) -> None:
        if not self.aborted.done():
            self.aborted.set_result(failure)

    def warn(self, code: str, message: str) -> None:
        if not (self._stopped or self.is_logging_in):
            self._builder.warn(code, message)
            if code in self._spec.work.fail_on:
                self.abort(Failure(ErrorKind.APPLICATION, code, message))

    def check_denials(self) -> None:
        if self.is_logging_in:
            return
        if "denied" in self._spec.work.fail_on and (message := next(iter(self._gate.denied.values()), None)):
            self.abort(Failure(ErrorKind.POLICY, "destination_denied", message, permanent=True))

    def pending(self, types: Collection[str], since: float) -> list[Request]:
        """Return the unfinished requests that began at `since` or later."""
        return [request for request in self._pending if request.began >= since and request.resource_type in types]

    def get_rendered_requests(self, page: Page, since: float) -> list[Request]:
        """Return the page's unfinished requests that a capture waits for."""
        pending = self.pending(RENDERED_TYPES, since)
        return [request for request in pending if request.page is page and not request.is_main_document]

    def forget(self, request: Request) -> None:
        if request in self._pending:
            del self._pending[request]
            self.activity += request.resource_type in RENDERED_TYPES

    @property
    def has_unchecked_assets(self) -> bool:
        return any(self._images.values())

    def pop_unchecked_assets(self) -> list[str]:
        """Return the assets that have been served as images since the last call."""
        urls = [url for url, unchecked in self._images.items() if unchecked]
        self._images |= dict.fromkeys(urls, False)
        return urls

    def warn_undecodable(self, url: str) -> None:
        """Warn about a broken image, unless it was blocked or failed to load, which has been handled already."""
        if _normalize_url(url) in self._images or url.startswith("data:"):
            self.warn("resource_failed", f"{url} is not an image that the browser can read.")

    def get_status(self, url: str) -> int:
        return self._statuses.get(_normalize_url(url), 0)

    def get_error(self, url: str) -> str | None:
        return self._errors.get(_normalize_url(url))

    def get_load_failure(self, url: str, error: str) -> Failure:
        """Return why a document did not load. Chromium has only one error for all that the gate refuses."""
        if (status := self.get_status(url)) >= 400:
            return failures.http_error(url, status)
        return self._get_host_fault(url, error) or self._get_network_failure(url, error)

    async def wait_for_certificates(self) -> None:
        """Wait until the gate has inspected the sites that failed, so that a failure can name a certificate."""
        if self._inspections:
            await asyncio.wait(self._inspections)

    def _get_network_failure(self, url: str, error: str) -> Failure:
        known = self._gate.get_failure(url) or self._gate.tls.explain_browser_error(url, error)
        return known or failures.network_error(url, error)

    def _get_host_fault(self, url: str, error: str) -> Failure | None:
        if error.endswith(host_faults.INSUFFICIENT_RESOURCES):
            self._has_exceeded_request_limits = self._has_exceeded_request_limits or _exceed_limits(self._pending)
            if self._has_exceeded_request_limits:
                return None
        return host_faults.from_net_error(url, error)

    def spawn(self, call: Awaitable[Any]) -> None:
        """Run a call in the background and ignore its errors, since its page may be gone by then."""

        async def quietly() -> None:
            with contextlib.suppress(Exception):
                await call

        task = asyncio.create_task(quietly())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _on_request(self, request: Request) -> None:
        self._pending[request] = None
        self.activity += request.resource_type in RENDERED_TYPES

    def _on_response(self, request: Request) -> None:
        if request.is_main_document:
            self._errors.pop(_normalize_url(request.url), None)
            _remember(self._statuses, request.url, request.status)
        elif request.resource_type == "image" and request.status < 400 and request.status != 204:
            if len(self._images) < _MAX_IMAGES:
                self._images.setdefault(_normalize_url(request.url), request.url.startswith(ORIGIN))
            if "x-mixed-replace" in request.response_headers.get("content-type", ""):  # a camera's stream has no end
                self.forget(request)
        if request.status >= 400 and _is_resource(request):
            self.warn("resource_failed", failures.http_error(request.url, request.status).message)

    def _on_failed(self, request: Request) -> None:
        error = request.error
        if fault := self._get_host_fault(request.url, error):
            self.abort(fault)
        self.forget(request)
        is_disabled_script = request.resource_type == "script" and not self._spec.work.javascript  # as in a preload
        if error.startswith(_IGNORED_ERRORS) or is_disabled_script:
            return
        if request.is_main_document:
            _remember(self._errors, request.url, error)
        elif not request.url.startswith(_SCHEMES) and _is_from_bundle(request):  # as with C:\logo.png
            self.abort(missing_asset_failure(request.url))
        if request.is_main_document and self._gate.tls.needs_inspection(request.url, error):
            self._inspections.add(inspection := asyncio.create_task(self._gate.inspect_certificate(request.url)))
            inspection.add_done_callback(self._inspections.discard)
        failure = self._get_network_failure(request.url, error)
        if failure.code == "destination_denied":
            self.check_denials()
        if _is_resource(request) and (
            failure.code != "destination_denied" or "resource_failed" in self._spec.work.fail_on
        ):
            names_url = failure.message.startswith(request.url)
            self.warn("resource_failed", failure.message if names_url else f"{request.url}: {failure.message}")

    def _on_websocket(self, _: Target, event: Params) -> None:
        self._websocket_urls[event["requestId"]] = event["url"]

    def _on_websocket_error(self, _: Target, event: Params) -> None:
        url, error = self._websocket_urls.get(event["requestId"], ""), event["errorMessage"]
        # That error also means that the page has too many WebSockets open.
        if not error.endswith(host_faults.INSUFFICIENT_RESOURCES) and (fault := self._get_host_fault(url, error)):
            self.abort(fault)


def _exceed_limits(requests: Collection[Request]) -> bool:
    """Return true if a page with these requests in flight may have reached one of Chromium's limits on a page."""
    fetches = [request for request in requests if request.resource_type in ("fetch", "ping")]
    if len(requests) >= _MANY_REQUESTS or len(fetches) >= _MANY_FETCHES:
        return True
    return sum(len(fetch.url) + sum(map(len, fetch.headers.values())) for fetch in fetches) >= _MANY_FETCH_BYTES


def _is_from_bundle(request: Request) -> bool:
    return request.page is not None and request.page.main_frame.url.startswith(ORIGIN)


def _is_resource(request: Request) -> bool:
    """Return true for a subresource. `Tab` checks the main document, and `serve_asset` the submitted assets."""
    return not request.is_main_document and not request.url.startswith(ORIGIN)


def _normalize_url(url: str) -> str:
    return re.sub(r"^(\w+://)[^/]*@", r"\1", url.partition("#")[0])


def _remember(latest: dict[str, Any], url: str, value: object) -> None:
    latest.pop(key := _normalize_url(url), None)
    latest[key] = value
    if len(latest) > _MAX_DOCUMENTS:
        del latest[next(iter(latest))]

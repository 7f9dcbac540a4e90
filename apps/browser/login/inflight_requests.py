"""Waits for in-flight requests when a job ends, since a response may carry the identity's next single-use token."""

import asyncio
import re
import time
from collections.abc import Awaitable
from dataclasses import dataclass

from playwright.async_api import BrowserContext, Frame, Page, Request, Response, Route

from apps.browser.page.interception import ignore_if_closed
from apps.browser.page.network_monitor import get_frame
from apps.core.local_lease import LocalLease

WAIT_S = 6
MAX_REQUEST_AGE_S = 15
"""A request that has been open for longer is not waited for."""

_HOLD_S = 1
_STORE_S = 0.25
"""Time for the page to store what it received."""
_UNREAD_S = 1
_POLL_S = 0.02
_READ_BY_PAGE = ("document", "xhr", "fetch")
_COOKIES_ONLY = ("script", "image", "stylesheet", "ping", "other")
_STREAM = re.compile(r"event-stream|x-mixed-replace|nd-?json|json-seq|stream\+json|grpc-web|^(audio|video)/", re.I)
_LONG_POLL = re.compile(r"long[-_]?poll|transport=polling|/(poll|polling|cometd|xhr_streaming)(/|\?|$)", re.I)


@dataclass
class _OpenRequest:
    frame: Frame | None
    began: float
    until: float | None = None
    """When to treat the request as finished, if the browser may never report that."""


class InflightRequests:
    def __init__(self, context: BrowserContext) -> None:
        self._context = context
        self._open: dict[Request, _OpenRequest] = {}
        self._hosts: set[str] = set()
        self._pending_navigations: dict[Frame, Request] = {}
        self._stored_at = 0.0
        self._ending = False
        self._released = asyncio.Event()
        context.on("request", self._on_request)
        context.on("response", self._on_response)
        context.on("requestfinished", self._on_finished)
        context.on("requestfailed", self._on_failed)
        context.on("page", self._on_page)
        for page in context.pages:
            self._on_page(page)

    async def wait(self, lease: LocalLease) -> list[str]:
        """Block new requests and wait for the open ones. Return the URLs of those that are still open."""
        self._ending = True
        deadline = time.monotonic() + WAIT_S
        if not lease.lapsed:
            await self._hold_new_requests()
        while not lease.lapsed and (now := time.monotonic()) < deadline:
            ages = (now - entry.began for entry in self._get_open_requests().values())
            if now >= self._stored_at and all(age > MAX_REQUEST_AGE_S for age in ages):
                break
            await asyncio.sleep(_POLL_S)
        return [request.url for request in self._get_open_requests()]

    def release(self) -> None:
        """Abort the blocked requests. Call this after saving the session: a page whose request fails may log out."""
        self._released.set()

    async def _hold_new_requests(self) -> None:
        """Block new requests. That takes effect at once, but a busy or navigating page does not acknowledge it."""
        # Once routing is on, Playwright does not report a request sent just before until its response arrives. A round
        # trip to each page delivers those events first.
        round_trips = (page.evaluate("0") for page in self._context.pages)
        await _wait_briefly(asyncio.gather(*round_trips, return_exceptions=True))
        await _wait_briefly(self._context.route("**/*", ignore_if_closed(self._hold)))

    async def _hold(self, route: Route) -> None:
        self._open.pop(route.request, None)
        if not route.request.is_navigation_request():  # a held navigation would keep the page from responding to us
            await self._released.wait()
        await route.abort("aborted")

    def _get_open_requests(self) -> dict[Request, _OpenRequest]:
        now = time.monotonic()
        return {
            request: entry
            for request, entry in self._open.items()
            if (entry.until is None or now < entry.until)
            and not (entry.frame and (entry.frame.is_detached() or entry.frame.page.is_closed()))
        }

    def _on_request(self, request: Request) -> None:
        resource_type, url = request.resource_type, request.url
        if not url.startswith("http"):
            return
        host = url.split("/")[2].rpartition("@")[2]
        if resource_type == "document":
            self._hosts.add(host)
        elif _LONG_POLL.search(url) or "text/event-stream" in request.headers.get("accept", ""):
            return
        if resource_type in _READ_BY_PAGE or (resource_type in _COOKIES_ONLY and host in self._hosts):
            self._open[request] = _OpenRequest(get_frame(request), time.monotonic())

    def _on_response(self, response: Response) -> None:
        request, headers = response.request, response.headers
        if not (entry := self._open.get(request)):
            return
        if request.resource_type == "document" and entry.frame and response.status not in range(300, 400):
            self._pending_navigations[entry.frame] = request
        if request.resource_type in _COOKIES_ONLY or _STREAM.search(headers.get("content-type", "")):
            del self._open[request]
        elif request.resource_type == "fetch" and "no-store" in headers.get("cache-control", ""):
            entry.until = time.monotonic() + _UNREAD_S  # such a fetch does not finish unless the page reads its body

    def _on_finished(self, request: Request) -> None:
        if self._open.pop(request, None) and (self._ending or request.resource_type != "document"):
            self._stored_at = time.monotonic() + _STORE_S

    def _on_failed(self, request: Request) -> None:
        entry = self._open.pop(request, None)
        if entry and entry.frame and self._pending_navigations.get(entry.frame) is request:
            del self._pending_navigations[entry.frame]

    def _on_page(self, page: Page) -> None:
        page.on("framenavigated", self._on_navigated)

    def _on_navigated(self, frame: Frame) -> None:
        """Forget the previous document's requests, which end without an event. `pushState` also fires this event."""
        if navigation := self._pending_navigations.pop(frame, None):
            for request, entry in list(self._open.items()):
                if entry.frame is frame and request is not navigation:
                    del self._open[request]


async def _wait_briefly(call: Awaitable[object]) -> None:
    """Wait for a call for a short time, and leave it running if it takes longer."""
    running = asyncio.ensure_future(call)
    running.add_done_callback(lambda task: task.cancelled() or task.exception())
    await asyncio.wait([running], timeout=_HOLD_S)

"""Waits for in-flight requests when a job ends, since a response may carry the identity's next single-use token."""

import asyncio
import math
import re
import time

from apps.browser.cdp import javascript
from apps.browser.cdp.network import Request
from apps.browser.failures import best_effort
from apps.browser.page.interception import InterceptionRule, PausedRequest
from apps.browser.page.tabs import Tabs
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


class InflightRequests:
    def __init__(self, tabs: Tabs) -> None:
        self._context, self._interceptor = tabs.context, tabs.interceptor
        self._open: dict[Request, float] = {}
        """Each with the time at which to treat it as finished, since the browser may never report that."""
        self._hosts: set[str] = set()
        self._held_ids: set[str] = set()
        self._stored_at = 0.0
        self._ending = False
        tabs.context.on("request", self._on_request)
        tabs.context.on("response", self._on_response)
        tabs.context.on("requestfinished", self._on_finished)
        tabs.context.on("requestfailed", lambda request: self._open.pop(request, None))

    async def wait(self, lease: LocalLease) -> list[str]:
        """Block new requests and wait for the open ones. Return the URLs of those that are still open."""
        self._ending = True
        deadline = time.monotonic() + WAIT_S
        if not lease.lapsed:
            await self._hold_new_requests()
        while not lease.lapsed and (now := time.monotonic()) < deadline:
            ages = (now - request.began for request in self._get_open_requests())
            if now >= self._stored_at and all(age > MAX_REQUEST_AGE_S for age in ages):
                break
            await asyncio.sleep(_POLL_S)
        return [request.url for request in self._get_open_requests()]

    async def _hold_new_requests(self) -> None:
        """Block new requests until the context closes. A busy or navigating page does not acknowledge that."""
        async with best_effort(_HOLD_S):
            await self._interceptor.add(InterceptionRule([{"urlPattern": "*"}], self._hold))
            # A request can reach the site before its renderer reports it. This response follows any such report.
            await self._context.send_to_targets(lambda _: [javascript.PING])

    def _hold(self, paused: PausedRequest) -> bool:
        """Leave a request paused, since a page whose request fails may log out."""
        if paused.has_response:
            return False
        self._held_ids.add(paused.event.get("networkId", ""))
        if paused.resource_type == "document":  # a held navigation would keep the page from responding to us
            paused.fail("Aborted")
        return True

    def _get_open_requests(self) -> list[Request]:
        now = time.monotonic()
        return [request for request, until in self._open.items() if now < until and request.id not in self._held_ids]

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
            self._open[request] = math.inf

    def _on_response(self, request: Request) -> None:
        if request not in self._open:
            return
        headers = request.response_headers
        if request.resource_type in _COOKIES_ONLY or _STREAM.search(headers.get("content-type", "")):
            del self._open[request]
        elif request.resource_type == "fetch" and "no-store" in headers.get("cache-control", ""):
            self._open[request] = time.monotonic() + _UNREAD_S  # it does not finish unless the page reads its body

    def _on_finished(self, request: Request) -> None:
        if self._open.pop(request, None) and (self._ending or request.resource_type != "document"):
            self._stored_at = time.monotonic() + _STORE_S

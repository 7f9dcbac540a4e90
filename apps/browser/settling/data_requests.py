"""Tracks the requests that feed a page's scripts, and tells them from polling and from open streams."""

import re
from collections import Counter
from dataclasses import dataclass

from apps.browser.cdp.connection import Params
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.frame import Frame
from apps.browser.cdp.network import Request
from apps.browser.cdp.page import Page
from apps.browser.cdp.target import Target
from apps.browser.settling.page_activity import PageActivity

_DATA_TYPES = ("fetch", "xhr", "script", "eventsource")
_MAX_REMEMBERED = 5000
_TIMESTAMP_OR_RANDOM = re.compile(r"\d{10,}")
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class NetworkActivity:
    awaited: tuple[str, ...] = ()
    """The URLs of the open requests that are neither polling nor streams."""
    polling: tuple[str, ...] = ()
    streams: tuple[str, ...] = ()
    """The URLs of the open WebSockets and event streams."""
    has_polled: bool = False
    events: int = 0
    """Counts each request as it begins, and again as it ends."""
    first_responses: int = 0
    """Counts the ended requests that were the first of their kind, and the WebSockets that were the first to a URL."""


@dataclass(frozen=True)
class _Repeats:
    """How many requests like this one had ended when it began."""

    exact: int
    similar: int
    """These may differ in the numbers of their query or body, as a counter makes them."""

    def is_polling(self, has_repeating_timer: bool) -> bool:
        """With fewer repeats it may be a retry, or the next page of a list."""
        return (self.exact >= 1 or self.similar >= 2) if has_repeating_timer else self.exact >= 3


class DataRequests:
    def __init__(self, context: BrowserContext, page: Page) -> None:
        self._page = page
        self._open: dict[Request, _Repeats] = {}
        self._websockets: dict[str, str] = {}
        self._ended: Counter[int] = Counter()
        self._events = self._first_responses = 0
        self._has_repeated = False
        context.on("request", self._on_request)
        context.on("requestfinished", self._on_ended)
        context.on("requestfailed", self._on_ended)
        context.on("framenavigated", self._on_navigated)
        context.on("Network.webSocketCreated", self._on_websocket)
        context.on("Network.webSocketClosed", lambda _, event: self._websockets.pop(event["requestId"], None))

    def read(self, scripts: PageActivity) -> NetworkActivity:
        awaited, polling, streams = [], [], list(self._websockets.values())
        for request, repeats in self._open.items():
            # Chromium reports no end for the script of a worker that was terminated before it started.
            is_worker_script = request.resource_type == "script" and not request.loader_id
            if _is_stream(request) or (is_worker_script and scripts.has_terminated_worker):
                streams.append(request.url)
            elif repeats.is_polling(scripts.has_repeating_timer):
                polling.append(request.url)
            else:
                awaited.append(request.url)
        return NetworkActivity(
            tuple(awaited), tuple(polling), tuple(streams), self._has_repeated, self._events, self._first_responses
        )

    def forget_open(self) -> None:
        self._open.clear()

    def _on_request(self, request: Request) -> None:
        if request.page is self._page and request.resource_type in _DATA_TYPES and not request.url.startswith("chrome"):
            self._open[request] = repeats = _Repeats(*(self._ended[key] for key in _get_keys(request)))
            self._has_repeated |= repeats.similar > 0
            self._events += 1

    def _on_ended(self, request: Request) -> None:
        if not (repeats := self._open.pop(request, None)):
            return
        self._events += 1
        self._first_responses += not repeats.similar
        if len(self._ended) < _MAX_REMEMBERED and not 300 <= request.status < 304:
            self._ended.update(set(_get_keys(request)))

    def _on_websocket(self, target: Target, event: Params) -> None:
        if target.page is self._page:
            self._websockets[event["requestId"]] = event["url"]
            key = hash(_NUMBER.sub("", event["url"]))
            self._first_responses += not self._ended[key]
            self._ended[key] += 1

    def _on_navigated(self, _: Page, frame: Frame) -> None:
        if frame is self._page.main_frame:
            self._ended.clear()
            self._websockets.clear()
            self._has_repeated = False


def _get_keys(request: Request) -> tuple[int, int]:
    """Return the keys that the request shares with its exact repeats, and with similar requests."""
    path, _, query = request.url.partition("?")
    parameters = f"{query} {request.post_data}"
    if request.post_data is None:  # its body is too large to be reported, so nothing shows that it is a repeat
        return hash(request.id), hash(request.id)
    return (
        hash((request.method, _TIMESTAMP_OR_RANDOM.sub("", f"{path} {parameters}"))),
        hash((request.method, _TIMESTAMP_OR_RANDOM.sub("", path), _NUMBER.sub("", parameters))),
    )


def _is_stream(request: Request) -> bool:
    """Return true for a response that may stay open although nothing more is to come.

    Chromium reads the body of a `no-store` fetch only when the page does, and the tracker sees the page doing that.
    """
    headers = request.response_headers
    is_read_on_demand = request.resource_type == "fetch" and "no-store" in headers.get("cache-control", "")
    return (
        request.resource_type == "eventsource" or "event-stream" in headers.get("content-type", "") or is_read_on_demand
    )

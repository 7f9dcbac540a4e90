"""Tracks the requests that feed a page's scripts, and tells them from polling and from open streams."""

import re
import secrets
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from apps.browser.cdp.connection import Params
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.frame import Frame
from apps.browser.cdp.network import Request
from apps.browser.cdp.page import Page
from apps.browser.cdp.target import Target
from apps.browser.settling.page_activity import PageActivity

_DATA_TYPES = ("fetch", "xhr", "script", "eventsource")
_REPEATS_WITHOUT_TIMER = 3
"""A request that no timer made is polling once it has been made this often. Before that, it may be a retry."""
_MAX_REMEMBERED = 5000
_TIMESTAMP_OR_RANDOM = re.compile(r"\d{10,}")
_NUMBER = re.compile(r"\d+")
_ID_IN_PATH = re.compile(r"/[\da-f-]*\d[\da-f-]*(?=/|$)")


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


class _Repeats(NamedTuple):
    """How many requests like this one had ended when it began."""

    exact: int
    """These may differ only in a timestamp."""
    similar: int
    """These may differ in the numbers of their query or body, as the pages of a list do."""
    same_path: int
    """These may differ in their query, their body and the ids in their path."""


class DataRequests:
    def __init__(self, context: BrowserContext, page: Page) -> None:
        self._page = page
        self._open: dict[Request, _Repeats] = {}
        self._websockets: dict[str, str] = {}
        self._ended: Counter[int] = Counter()
        self._new_responses: deque[tuple[str, _Repeats]] = deque(maxlen=100)
        """The ended requests that were the first of their kind, until a reading tells whether a timer made them."""
        self._events = self._first_responses = 0
        self._has_repeated = False
        context.on("request", self._on_request)
        context.on("requestfinished", self._on_ended)
        context.on("requestfailed", self._on_ended)
        context.on("framenavigated", self._on_navigated)
        context.on("Network.webSocketCreated", self._on_websocket)
        context.on("Network.webSocketClosed", lambda _, event: self._websockets.pop(event["requestId"], None))

    def read(self, scripts: PageActivity) -> NetworkActivity:
        while self._new_responses:
            is_polling = _is_polling(*self._new_responses.popleft(), scripts)
            self._first_responses += not is_polling
            self._has_repeated |= is_polling
        awaited, polling, streams = [], [], list(self._websockets.values())
        for request, repeats in self._open.items():
            if _is_stream(request, scripts):
                streams.append(request.url)
            elif _is_polling(request.url, repeats, scripts) or request.url in scripts.beacon_urls:
                polling.append(request.url)
            else:
                awaited.append(request.url)
        return NetworkActivity(
            tuple(awaited), tuple(polling), tuple(streams), self._has_repeated, self._events, self._first_responses
        )

    def is_any_open(self, urls: Collection[str]) -> bool:
        return any(request.url in urls for request in self._open)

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
        if not repeats.similar:
            self._new_responses.append((request.url, repeats))
        if len(self._ended) < _MAX_REMEMBERED and not 300 <= request.status < 304:
            self._ended.update(_get_keys(request))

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


def _get_keys(request: Request) -> list[int]:
    """Return the keys that the request shares with others, in the order of the fields of `_Repeats`."""
    path, _, query = request.url.partition("?")
    # Nothing shows that a request is a repeat if its body is too large to be reported.
    parameters = f"{query} {secrets.token_hex() if request.post_data is None else request.post_data}"
    keys = (
        _TIMESTAMP_OR_RANDOM.sub("", f"{path} {parameters}"),
        f"{_TIMESTAMP_OR_RANDOM.sub('', path)} {_NUMBER.sub('', parameters)}",
        _ID_IN_PATH.sub("", path),
    )
    return [hash((index, request.method, key)) for index, key in enumerate(keys)]


def _is_polling(url: str, repeats: _Repeats, scripts: PageActivity) -> bool:
    return repeats.exact >= _REPEATS_WITHOUT_TIMER or (repeats.same_path > 0 and url in scripts.polled_urls)


def _is_stream(request: Request, scripts: PageActivity) -> bool:
    """Return true for a request that may stay open although nothing more is to come."""
    headers = request.response_headers
    if request.resource_type == "eventsource" or "event-stream" in headers.get("content-type", ""):
        return True
    # Chromium reports no end for the script of a worker that was terminated before it started.
    if request.resource_type == "script":
        return not request.loader_id and scripts.has_terminated_worker
    # It reads the body of a `no-store` fetch only when the page does. The tracker waits for `json()` and the like.
    is_read_on_demand = request.resource_type == "fetch" and "no-store" in headers.get("cache-control", "")
    return is_read_on_demand and not scripts.has_read_stream

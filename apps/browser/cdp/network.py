"""Tracks the requests of all the pages, frames and workers of a context."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from apps.browser.cdp.connection import CdpSession, Command, Params
from apps.browser.cdp.events import EventEmitter
from apps.browser.cdp.frame import Frame
from apps.browser.cdp.page import Page
from apps.browser.cdp.target import Target

ABORTED = "net::ERR_ABORTED"
# No response's body is ever read. A request's body tells a chain of requests to one URL from polling.
ENABLE: Command = ("Network.enable", {"maxTotalBufferSize": 0, "maxResourceBufferSize": 0, "maxPostDataSize": 32_000})

_NAMED_TYPES = {"document", "stylesheet", "image", "media", "font", "script", "xhr", "fetch", "ping"}
_NAMED_TYPES |= {"texttrack", "eventsource", "manifest"}


@dataclass(eq=False)
class Request:
    """One request. Each redirect begins another, with the same id."""

    id: str
    url: str
    method: str
    resource_type: str
    headers: dict[str, str]
    """With lower-case names, as are the response's."""
    page: Page | None
    frame_id: str
    loader_id: str
    session: CdpSession
    post_data: str | None = ""
    """None if the request has a body that is too large to be reported."""
    began: float = field(default_factory=time.monotonic)
    status: int = 0
    """0 until it has a response."""
    response_headers: dict[str, str] = field(default_factory=dict)
    error: str = ""

    @property
    def frame(self) -> Frame | None:
        return self.page.get_frame(self.frame_id) if self.page else None

    @property
    def is_main_document(self) -> bool:
        return self.resource_type == "document" and self.page is not None and self.frame_id == self.page.id


def to_resource_type(cdp_type: str) -> str:
    return name if (name := cdp_type.lower()) in _NAMED_TYPES else "other"


class RequestTracker:
    """Makes a context emit `request`, then perhaps `response`, and always `requestfinished` or `requestfailed`.

    A request may end in another session than it began in, as does that for an iframe's document or a worker's script.
    """

    def __init__(self, events: EventEmitter) -> None:
        self.open: dict[str, Request] = {}
        self._events = events
        events.on("Network.requestWillBeSent", self._on_request)
        events.on("Network.responseReceived", self._on_response)
        events.on("Network.loadingFinished", self._on_finished)
        events.on("Network.loadingFailed", self._on_failed)
        # Chromium sends no event for the requests of a document or a worker that has ended.
        events.on("framenavigated", self._on_frame_navigated)
        events.on("framedetached", lambda _, frame: self._abort(lambda request: request.frame_id == frame.id))
        events.on("targetclosed", self._on_target_closed)

    def _on_request(self, target: Target, event: Params) -> None:
        url, request_id = event["request"]["url"], event["requestId"]
        previous = self.open.pop(request_id, None)
        if redirect := event.get("redirectResponse"):
            if not previous:
                return
            self._record_response(previous, redirect)
        if previous:
            self._events.emit("requestfinished", previous)
        # The full build requests a site's icon by itself, and a missing one is no fault of the page.
        is_icon = url.endswith("/favicon.ico") and event.get("type") in ("Other", "Image")
        if is_icon or url.startswith("data:") or event.get("type") == "Preflight":
            return
        self.open[request_id] = request = Request(
            id=request_id,
            url=url,
            method=event["request"]["method"],
            resource_type=to_resource_type(event.get("type", "")),
            headers=_lower_names(event["request"]["headers"]),
            page=target.page,
            frame_id=event.get("frameId") or target.frame_id,
            loader_id=event["loaderId"],
            session=target.session,
            post_data=event["request"].get("postData") if event["request"].get("hasPostData") else "",
        )
        self._events.emit("request", request)

    def _on_response(self, target: Target, event: Params) -> None:
        if request := self.open.get(event["requestId"]):
            request.session = target.session
            self._record_response(request, event["response"])

    def _record_response(self, request: Request, response: Params) -> None:
        request.status, request.response_headers = response["status"], _lower_names(response["headers"])
        self._events.emit("response", request)

    def _on_finished(self, _: Target, event: Params) -> None:
        if request := self.open.pop(event["requestId"], None):
            self._events.emit("requestfinished", request)

    def _on_failed(self, _: Target, event: Params) -> None:
        if not (request := self.open.pop(event["requestId"], None)):
            return
        if request.status == 204 and request.resource_type != "document":  # reported as aborted, for lack of a body
            self._events.emit("requestfinished", request)
        else:
            request.error = event["errorText"] or event.get("blockedReason", "")
            self._events.emit("requestfailed", request)

    def _on_frame_navigated(self, _: Page, frame: Frame) -> None:
        def is_of_previous_document(request: Request) -> bool:
            is_next_navigation = request.resource_type == "document" and not request.status
            return request.frame_id == frame.id and request.loader_id != frame.loader_id and not is_next_navigation

        self._abort(is_of_previous_document)

    def _on_target_closed(self, target: Target) -> None:
        if target.type == "page":
            self._abort(lambda request: request.page is target.page)
        elif not target.has_documents:  # the request for a worker's script has the worker's id
            self._abort(lambda request: request.session is target.session or request.id == target.id)

    def _abort(self, has_ended: Callable[[Request], bool]) -> None:
        for request in [request for request in self.open.values() if has_ended(request)]:
            del self.open[request.id]
            request.error = ABORTED
            self._events.emit("requestfailed", request)


def _lower_names(headers: dict[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()}

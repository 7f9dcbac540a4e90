"""Decides when a page's network is idle, for `wait_until: "networkidle"`."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.frame import Frame
from apps.browser.cdp.network import Request
from apps.browser.cdp.page import Page

IDLE_S = 0.5


@dataclass
class _FrameTraffic:
    open: set[Request] = field(default_factory=set)
    quiet_since: float = 0
    was_idle: bool = False

    def check_idle(self) -> bool:
        self.was_idle |= not self.open and time.monotonic() >= self.quiet_since + IDLE_S
        return self.was_idle


class NetworkIdleTracker:
    """A frame is idle once its document has gone `IDLE_S` without a request, whatever it requests afterwards."""

    def __init__(self) -> None:
        self._frames: defaultdict[str, _FrameTraffic] = defaultdict(_FrameTraffic)

    def start(self, context: BrowserContext) -> None:
        context.on("request", self._on_request)
        context.on("requestfinished", self._on_ended)
        context.on("requestfailed", self._on_ended)
        context.on("framenavigated", self._on_navigated)
        context.on("framedetached", lambda _, frame: self._frames.pop(frame.id, None))

    def is_idle(self, page: Page) -> bool:
        return all(self._frames[frame.id].check_idle() for frame in page.frames)

    def list_open_urls(self, page: Page) -> list[str]:
        """Return the URLs that keep the page from being idle."""
        busy = (traffic for frame in page.frames if not (traffic := self._frames[frame.id]).check_idle())
        return sorted(request.url for traffic in busy for request in traffic.open)

    def _on_request(self, request: Request) -> None:
        if request.resource_type != "eventsource":  # it never ends
            traffic = self._frames[request.frame_id]
            if request.resource_type == "document":  # a new frame has been quiet only for lack of a document
                traffic.was_idle &= bool(request.frame and request.frame.url)
            else:
                traffic.check_idle()
            traffic.open.add(request)

    def _on_ended(self, request: Request) -> None:
        if (traffic := self._frames.get(request.frame_id)) and request in traffic.open:
            traffic.open.remove(request)
            traffic.quiet_since = time.monotonic()

    def _on_navigated(self, _: Page, frame: Frame) -> None:
        traffic = self._frames[frame.id]
        traffic.was_idle, traffic.quiet_since = False, time.monotonic()

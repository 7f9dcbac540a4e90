"""Rectangles on a page, and the size of the page and its viewport."""

import math
from typing import Any, NamedTuple, Protocol

from apps.browser.cdp.connection import CdpSession
from apps.browser.cdp.javascript import RemoteObject
from apps.browser.failures import BrowserError
from apps.browser.page.tab import Tab


class Box(NamedTuple):
    """A rectangle in CSS pixels, measured from the document's top left corner."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def enclosing(cls, x: float, y: float, width: float, height: float) -> "Box":
        left, top = math.floor(x + 0.001), math.floor(y + 0.001)
        return cls(left, top, math.ceil(x + width - 0.001) - left, math.ceil(y + height - 0.001) - top)

    @property
    def has_area(self) -> bool:
        return self.width > 0 and self.height > 0

    def as_clip(self) -> dict[str, Any]:
        return {"clip": {**self._asdict(), "scale": 1}}

    def intersect(self, other: "Box") -> "Box":
        left, top = max(self.x, other.x), max(self.y, other.y)
        right = min(self.x + self.width, other.x + other.width)
        return Box(left, top, right - left, min(self.y + self.height, other.y + other.height) - top)

    def moved(self, right: int, down: int) -> "Box":
        return self._replace(x=self.x + right, y=self.y + down)

    def tiles(self, size: "Box") -> list["Box"]:
        """Split the box, row by row, into tiles no larger than `size`."""
        return [
            size._replace(x=x, y=y).intersect(self)
            for y in range(self.y, self.y + self.height, size.height)
            for x in range(self.x, self.x + self.width, size.width)
        ]

    def scaled(self, scale: float) -> "Box":
        return Box.enclosing(*(length * scale for length in self))


Tiles = list[tuple[Box, bytes]]
"""PNG images, each with its position."""


class Bounds(NamedTuple):
    """An element's border box in CSS pixels, measured from the viewport's top left corner."""

    x: float
    y: float
    width: float
    height: float


class Element(Protocol):
    """The element that a selector matches."""

    async def wait_until_attached(self) -> None: ...

    async def wait_until_visible(self) -> None: ...

    async def evaluate(self, function: str, argument: Any = None, /) -> Any: ...

    async def get_bounds(self) -> Bounds | None: ...


async def get_bounds(element: RemoteObject) -> Bounds | None:
    """Return the bounds of an element in the main frame's process, or None if it is not displayed."""
    try:
        quad = (await element.session.send("DOM.getBoxModel", {"objectId": element.id}))["model"]["border"]
    except BrowserError:
        return None
    xs, ys = quad[::2], quad[1::2]
    right, down = await get_visual_offset(element.session)
    return Bounds(min(xs) + right, min(ys) + down, max(xs) - min(xs), max(ys) - min(ys))


async def get_visual_offset(session: CdpSession) -> tuple[float, float]:
    """Return where the screen is within the layout viewport. CDP and Playwright measure elements from the screen.

    It is (0, 0) except on a mobile profile, in a page that is wider than the screen or zoomed in.
    """
    screen = (await session.send("Page.getLayoutMetrics"))["cssVisualViewport"]
    return screen["offsetX"], screen["offsetY"]


async def get_zoom(tab: Tab) -> float:
    """Return the page's zoom, which is 1 except on a mobile profile."""
    return float((await tab.session.send("Page.getLayoutMetrics"))["cssVisualViewport"]["scale"])


async def get_layout(tab: Tab) -> tuple[Box, Box]:
    """Return the boxes of the whole page and of its viewport."""
    metrics = await tab.session.send("Page.getLayoutMetrics")
    page, visible = metrics["cssContentSize"], metrics["cssLayoutViewport"]
    viewport = Box(visible["pageX"], visible["pageY"], visible["clientWidth"], visible["clientHeight"])
    return Box.enclosing(page["x"], page["y"], page["width"], page["height"]), viewport

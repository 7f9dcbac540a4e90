"""Captures cross-origin iframes, which Chromium leaves blank in a screenshot beyond the viewport.

Such an iframe is painted only while it is in view, so it is scrolled through and captured one viewport at a time.
"""

import asyncio
import contextlib
import io
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from PIL import Image

from apps.browser.capture.render_wait import STALL_S, RenderWaiter
from apps.browser.cdp.frame import Frame
from apps.browser.cdp.javascript import RemoteObject
from apps.browser.failures import BrowserError, best_effort, suppress_if
from apps.browser.page.geometry import Box, Tiles, get_bounds, get_layout
from apps.browser.page.scripts import ELEMENTS
from apps.browser.page.tab import Tab

_MAX_SHOTS = 3
IS_SHOWN = "el => el.clientWidth > 1 && el.clientHeight > 1 && el.checkVisibility({visibilityProperty: true})"
_INSETS = """element => {
  const style = getComputedStyle(element), zoom = element.getBoundingClientRect().width / element.offsetWidth;
  return ["Left", "Top", "Right", "Bottom"]
    .map(side => zoom * (parseFloat(style[`border${side}Width`]) + parseFloat(style[`padding${side}`])));
}"""
_IS_FIXED = """element => {
  while (element.offsetParent) element = element.offsetParent;
  return window === top && getComputedStyle(element).position === "fixed";
}"""
_IS_IN_VIEW = """element => new Promise(done => {
  const observer = new IntersectionObserver(([seen]) => (observer.disconnect(), done(seen.intersectionRatio > 0)));
  observer.observe(element);
})"""
# By the third animation frame, the first has been painted.
_PAINTED = "async () => { for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame); }"
# How much the element's ancestors clip off each side. An IntersectionObserver knows which of them clip it.
_CLIPPED_EDGES = """element => new Promise(done => {
  const observer = new IntersectionObserver(([{boundingClientRect: all, intersectionRect: seen}]) => {
    observer.disconnect();
    done([seen.left - all.left, seen.top - all.top, all.right - seen.right, all.bottom - seen.bottom]);
  }, {rootMargin: "10000000px"});
  observer.observe(element);
})"""
# Fixed and sticky elements would appear in every tile. Move each back to its place in the screenshot, or hide it.
_PIN_FIXED_ELEMENTS = f"""frame => {{
  {ELEMENTS}
  const ancestors = new Set(), changes = [];
  const above = node => node.assignedSlot ?? node.parentNode
    ?? (node.defaultView ? node.defaultView.frameElement : node.host);
  for (let node = frame; node; node = above(node)) ancestors.add(node);
  const page = [...ancestors].findLast(node => node.nodeType === Node.DOCUMENT_NODE), view = page.defaultView;
  const findPinned = () => elements(page).filter(element => /fixed|sticky/.test(getComputedStyle(element).position));
  const place = element => (({{x, y}}) => [x + view.scrollX, y + view.scrollY])(element.getBoundingClientRect());
  const homes = new Map(findPinned().map(element => [element, place(element)]));
  const offset = element => place(element).map((at, axis) => homes.get(element)[axis] - at);
  const isHome = element => homes.has(element) && offset(element).every(length => Math.abs(length) < 0.5);
  const change = (element, name, value, composite) =>
    changes.push(element.animate({{[name]: [value, value]}}, {{duration: Infinity, composite}}));
  const cancel = () => changes.splice(0).forEach(element => element.cancel());
  const hold = () => {{
    cancel();
    for (const element of findPinned()) {{
      if (homes.has(element) && !isHome(element) && getComputedStyle(element).position === "sticky")
        change(element, "translate", offset(element).map(length => `${{length}}px`).join(" "), "add");
      if (!isHome(element) && !ancestors.has(element)) change(element, "opacity", 0, "replace");
    }}
  }};
  return {{hold, cancel}};
}}"""
_APPLY_PINS = "pins => pins.hold()"
_SCROLL_BY = """(left, top) => scrollBy({left, top, behavior: "instant"})"""
_SCROLL_TO = """(left, top) => scrollTo({left, top, behavior: "instant"})"""


@dataclass(frozen=True)
class Iframe:
    frame: Frame
    element: RemoteObject
    box: Box
    """The position of its content on the page."""


async def find_unpainted(tab: Tab, box: Box, trusts_viewport: bool) -> list[Iframe]:
    """Return the iframes that may be partly blank in a screenshot of `box`."""
    if not tab.page.main_frame.children:
        return []
    _, viewport = await get_layout(tab)
    iframes = await find_outermost(tab.page.main_frame, _is_cross_origin, viewport)
    parts = [(iframe, iframe.box.intersect(box)) for iframe in iframes]
    return [
        iframe for iframe, part in parts if part.has_area and not (trusts_viewport and part == part.intersect(viewport))
    ]


async def find_outermost(
    parent: Frame, is_wanted: Callable[[Frame, RemoteObject], Awaitable[bool]], viewport: Box
) -> list[Iframe]:
    iframes = []
    for frame in parent.children:
        with _unless_detached(frame):
            if not frame.url or not await (element := await frame.get_owner_element()).evaluate(IS_SHOWN):
                continue
            if not await is_wanted(frame, element):
                iframes += await find_outermost(frame, is_wanted, viewport)
            elif position := await _get_content_box(element):
                iframes.append(Iframe(frame, element, position.moved(viewport.x, viewport.y)))
    return iframes


def _unless_detached(frame: Frame) -> contextlib.AbstractContextManager[None]:
    return suppress_if(lambda: frame.is_detached)


async def _is_cross_origin(_: Frame, element: RemoteObject) -> bool:
    return bool(await element.evaluate("iframe => !iframe.contentDocument"))


async def _get_content_box(element: RemoteObject) -> Box | None:
    """Return the element's content box, relative to the viewport."""
    if not (bounds := await get_bounds(element)):
        return None
    return _inset(*bounds, await element.evaluate(_INSETS))


async def _get_unclipped_box(iframe: Iframe) -> Box:
    """Return the part of the iframe's content that its ancestors do not clip."""
    cuts = zip(await iframe.element.evaluate(_CLIPPED_EDGES), await iframe.element.evaluate(_INSETS), strict=True)
    return _inset(*iframe.box, [max(0, cut - inset) for cut, inset in cuts])


def _inset(x: float, y: float, width: float, height: float, insets: list[float]) -> Box:
    left, top, right, bottom = insets
    return Box.enclosing(x + left, y + top, width - left - right, height - top - bottom)


class IframeCapturer:
    def __init__(self, tab: Tab, animations: str, scale: float, shoot: Callable[[], Awaitable[bytes]]) -> None:
        """`shoot` returns a PNG of the viewport."""
        self._tab = tab
        self._animations = animations
        self._scale = scale
        self._shoot = shoot

    async def capture_tiles(self, iframe: Iframe, box: Box) -> Tiles:
        """Capture the part of the iframe that is within `box`. Return each tile with its position on the page."""
        x, y = await self._tab.call("() => [scrollX, scrollY]")
        async with self._tab.restore_afterwards(lambda: self._tab.call(_SCROLL_TO, x, y)):
            tiles = await self._scan(iframe, box)
            return await self._scan_replacement(iframe, box) if iframe.frame.is_detached else tiles

    async def _scan_replacement(self, removed: Iframe, box: Box) -> Tiles:
        """Capture a removed iframe's replacement. An advertisement is often replaced as it comes into view."""
        tab = self._tab
        await RenderWaiter(tab, self._animations).wait_for_viewport()
        iframes = await find_outermost(tab.page.main_frame, _is_cross_origin, (await get_layout(tab))[1])
        if replacement := next((iframe for iframe in iframes if iframe.box == removed.box), None):
            tiles = await self._scan(replacement, box)
            if not replacement.frame.is_detached:
                return tiles
        tab.monitor.warn("content_clipped", f"The frame {removed.frame.url} was removed before it could be captured.")
        return []

    async def _scan(self, iframe: Iframe, box: Box) -> Tiles:
        page, viewport = await get_layout(self._tab)
        screen, tiles = viewport._replace(x=0, y=0), []
        with _unless_detached(iframe.frame):
            reach = viewport if await iframe.element.evaluate(_IS_FIXED) else page
            area = (await _get_unclipped_box(iframe)).intersect(box).intersect(reach)
            pins = await iframe.element.evaluate_handle(_PIN_FIXED_ELEMENTS)
            async with undo_afterwards(self._tab, [pins]):
                for part in area.tiles(screen):
                    if tile := await self._capture_tile(iframe, part, screen, pins):
                        tiles.append((part, tile))
        return tiles

    async def _capture_tile(self, iframe: Iframe, part: Box, screen: Box, pins: RemoteObject) -> bytes | None:
        tab = self._tab

        async def on_screen() -> Box:
            position = await _get_content_box(iframe.element) or iframe.box
            return part.moved(position.x - iframe.box.x, position.y - iframe.box.y)

        before = await on_screen()
        if before != (visible := before.intersect(screen)):
            left = before.x if visible.width != before.width else 0
            top = before.y if visible.height != before.height else 0
            await tab.call(_SCROLL_BY, left, top)
            await pins.evaluate(_APPLY_PINS)
        is_in_view = await self.wait_for_render(iframe)
        await pins.evaluate(_APPLY_PINS)  # the page has handled the scroll event by now
        position = await on_screen()
        if iframe.frame.is_detached:
            return None
        # A page's size is rounded up, so its edge may be one pixel beyond the furthest scroll position.
        if (visible := position.intersect(screen)).width < position.width - 1 or visible.height < position.height - 1:
            tab.monitor.warn("content_clipped", f"Part of the frame {iframe.frame.url} could not be scrolled to.")
            return None
        return await self.capture_region(visible) if is_in_view and visible.has_area else None

    async def wait_for_render(self, iframe: Iframe) -> bool:
        """Wait for the iframe to be rendered. Return true if any of it is in view."""
        if is_in_view := await self.wait_for_paint(iframe.frame, iframe.element):
            await RenderWaiter(self._tab, self._animations, iframe.frame).wait_for_viewport()
        return is_in_view

    async def capture_region(self, region: Box) -> bytes:
        """Capture a part of the viewport."""
        # No event says that another process has finished painting, so capture until two images are equal.
        shot = last = b""
        for _ in range(_MAX_SHOTS):
            last, shot = shot, await self._shoot()
            if shot == last:
                break
        return await asyncio.to_thread(_crop, shot, region.scaled(self._scale))

    async def wait_for_paint(self, frame: Frame, element: RemoteObject) -> bool:
        """Wait for the iframe to be painted. Return false if it is out of view, where it never is."""
        if not await element.evaluate(_IS_IN_VIEW):
            return False
        await self.wait_for_document_paint(frame)
        return True

    async def wait_for_document_paint(self, frame: Frame) -> None:
        """Wait for a frame's document to be painted, and then for its iframes that are in view."""
        if frame not in self._tab.unresponsive_frames:
            async with best_effort(STALL_S):  # RenderWaiter warns about an unresponsive frame
                await frame.call(_PAINTED)
                for inner in frame.children:
                    if inner.url and await (owner := await inner.get_owner_element()).evaluate(IS_SHOWN):
                        await self.wait_for_paint(inner, owner)


def undo_afterwards(tab: Tab, changes: list[RemoteObject]) -> contextlib.AbstractAsyncContextManager[None]:
    """Call `cancel()` on each of the JavaScript handles when the block ends."""

    async def undo() -> None:
        for change in changes:
            with contextlib.suppress(BrowserError):  # its document has gone
                await change.evaluate("change => change.cancel()")

    return tab.restore_afterwards(undo)


def _crop(shot: bytes, box: Box) -> bytes:
    image = Image.open(io.BytesIO(shot))
    right, bottom = min(box.x + box.width, image.width), min(box.y + box.height, image.height)
    image.crop((box.x, box.y, right, bottom)).save(tile := io.BytesIO(), "png", compress_level=1)
    return tile.getvalue()

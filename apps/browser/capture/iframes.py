"""Frames of other origins, which Chromium leaves blank in a screenshot beyond the viewport.

Such a frame is drawn only while it is in sight. So it is scrolled through, and photographed a viewport at a time.
"""

import asyncio
import contextlib
import io
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass

from PIL import Image
from playwright.async_api import ElementHandle, Frame, JSHandle
from playwright.async_api import Error as PlaywrightError

from apps.browser.capture.render_wait import STALL_S, RenderWaiter
from apps.browser.page.geometry import Box, get_layout
from apps.browser.page.scripts import ELEMENTS
from apps.browser.page.tab import Tab

_MAX_SHOTS = 3
_IS_SHOWN = "it => it.clientWidth > 1 && it.clientHeight > 1 && it.checkVisibility({visibilityProperty: true})"
_INSETS = """it => {
  const style = getComputedStyle(it), zoom = it.getBoundingClientRect().width / it.offsetWidth;
  return ["Left", "Top", "Right", "Bottom"]
    .map(side => zoom * (parseFloat(style[`border${side}Width`]) + parseFloat(style[`padding${side}`])));
}"""
_IS_FIXED = """it => {
  while (it.offsetParent) it = it.offsetParent;
  return window === top && getComputedStyle(it).position === "fixed";
}"""
_IS_IN_SIGHT = """it => matchMedia("(scripting: none)").matches || new Promise(done => {
  const observer = new IntersectionObserver(([seen]) => (observer.disconnect(), done(seen.intersectionRatio > 0)));
  observer.observe(it);
})"""
# By the third, the first has been painted.
_PAINTED = """async () => {
  if (!matchMedia("(scripting: none)").matches) for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame);
}"""
# How much the elements around it cut off each side. An observer knows which of them clip it.
_CLIPPED_EDGES = """it => matchMedia("(scripting: none)").matches ? [0, 0, 0, 0] : new Promise(done => {
  const observer = new IntersectionObserver(([{boundingClientRect: all, intersectionRect: seen}]) => {
    observer.disconnect();
    done([seen.left - all.left, seen.top - all.top, all.right - seen.right, all.bottom - seen.bottom]);
  }, {rootMargin: "10000000px"});
  observer.observe(it);
})"""
# What follows the viewport would be in every piece. It is put back where the page's picture has it, or else hidden.
_PIN_FIXED_ELEMENTS = f"""frame => {{
  {ELEMENTS}
  const around = new Set(), changes = [];
  const above = it => it.assignedSlot ?? it.parentNode ?? (it.defaultView ? it.defaultView.frameElement : it.host);
  for (let it = frame; it; it = above(it)) around.add(it);
  const page = [...around].findLast(it => it.nodeType === Node.DOCUMENT_NODE), view = page.defaultView;
  const following = () => elements(page).filter(it => /fixed|sticky/.test(getComputedStyle(it).position));
  const place = it => (({{x, y}}) => [x + view.scrollX, y + view.scrollY])(it.getBoundingClientRect());
  const homes = new Map(following().map(it => [it, place(it)]));
  const way = it => place(it).map((at, axis) => homes.get(it)[axis] - at);
  const isHome = it => homes.has(it) && way(it).every(length => Math.abs(length) < 0.5);
  const change = (it, name, value, composite) =>
    changes.push(it.animate({{[name]: [value, value]}}, {{duration: Infinity, composite}}));
  const cancel = () => changes.splice(0).forEach(it => it.cancel());
  const hold = () => {{
    cancel();
    for (const it of following()) {{
      if (homes.has(it) && !isHome(it) && getComputedStyle(it).position === "sticky")
        change(it, "translate", way(it).map(length => `${{length}}px`).join(" "), "add");
      if (!isHome(it) && !around.has(it)) change(it, "opacity", 0, "replace");
    }}
  }};
  return {{hold, cancel}};
}}"""
_APPLY_PINS = "holder => holder.hold()"
_SCROLL_BY = """(left, top) => scrollBy({left, top, behavior: "instant"})"""
_SCROLL_TO = """(left, top) => scrollTo({left, top, behavior: "instant"})"""


@dataclass(frozen=True)
class Iframe:
    frame: Frame
    element: ElementHandle
    box: Box
    """Where its content is on the page."""


async def find_unpainted(tab: Tab, box: Box) -> list[Iframe]:
    """The frames that a screenshot of `box` would lack some of."""
    if not tab.page.main_frame.child_frames:
        return []
    _, viewport = await get_layout(tab)
    found = await find_outermost(tab.page.main_frame, _is_cross_origin, viewport)
    return [it for it in found if (part := it.box.intersect(box)).has_area and part != part.intersect(viewport)]


async def find_outermost(
    parent: Frame, is_wanted: Callable[[Frame, ElementHandle], Awaitable[bool]], viewport: Box
) -> list[Iframe]:
    found = []
    for frame in parent.child_frames:
        with _suppress_if_detached(frame):
            if not frame.url or not await (element := await frame.frame_element()).evaluate(_IS_SHOWN):
                continue
            if not await is_wanted(frame, element):
                found += await find_outermost(frame, is_wanted, viewport)
            elif at := await _get_content_box(element):
                found.append(Iframe(frame, element, at.moved(viewport.x, viewport.y)))
    return found


async def _is_cross_origin(_: Frame, element: ElementHandle) -> bool:
    return bool(await element.evaluate("it => !it.contentDocument"))


async def _get_content_box(element: ElementHandle) -> Box | None:
    """From the viewport's corner."""
    if not (at := await element.bounding_box()):
        return None
    left, top, right, bottom = await element.evaluate(_INSETS)
    return Box.enclosing(at["x"] + left, at["y"] + top, at["width"] - left - right, at["height"] - top - bottom)


async def _get_unclipped_box(embedded: Iframe) -> Box:
    """The part of its content that the elements around it let show."""
    cuts = zip(await embedded.element.evaluate(_CLIPPED_EDGES), await embedded.element.evaluate(_INSETS), strict=True)
    left, top, right, bottom = (max(0, cut - inset) for cut, inset in cuts)
    x, y, width, height = embedded.box
    return Box.enclosing(x + left, y + top, width - left - right, height - top - bottom)


@contextlib.contextmanager
def _suppress_if_detached(frame: Frame) -> Iterator[None]:
    try:
        yield
    except PlaywrightError:
        if not frame.is_detached():
            raise


class IframeCapturer:
    def __init__(self, tab: Tab, animations: str, scale: float, shoot: Callable[[], Awaitable[bytes]]) -> None:
        """`shoot` gives the viewport as a PNG."""
        self._tab = tab
        self._animations = animations
        self._scale = scale
        self._shoot = shoot

    async def capture_tiles(self, embedded: Iframe, box: Box) -> list[tuple[Box, bytes]]:
        """What the frame shows within `box`, each piece with its place on the page."""
        tab = self._tab
        x, y = await tab.call("() => [scrollX, scrollY]")
        try:
            taken = await self._scan(embedded, box)
            if embedded.frame.is_detached():
                taken = await self._scan_replacement(embedded, box)
        except BaseException:
            tab.watch.spawn(tab.call(_SCROLL_TO, x, y))  # not awaited, since the page may be what does not answer
            raise
        await tab.call(_SCROLL_TO, x, y)
        return taken

    async def _scan_replacement(self, gone: Iframe, box: Box) -> list[tuple[Box, bytes]]:
        """An advertisement is often replaced as it comes into view."""
        tab = self._tab
        await RenderWaiter(tab, self._animations).wait_for_viewport()
        found = await find_outermost(tab.page.main_frame, _is_cross_origin, (await get_layout(tab))[1])
        if successor := next((it for it in found if it.box == gone.box), None):
            taken = await self._scan(successor, box)
            if not successor.frame.is_detached():
                return taken
        tab.watch.warn("content_clipped", f"The frame {gone.frame.url} was removed before it could be captured.")
        return []

    async def _scan(self, embedded: Iframe, box: Box) -> list[tuple[Box, bytes]]:
        page, viewport = await get_layout(self._tab)
        screen, taken = viewport._replace(x=0, y=0), []
        with _suppress_if_detached(embedded.frame):
            reach = viewport if await embedded.element.evaluate(_IS_FIXED) else page
            wanted = (await _get_unclipped_box(embedded)).intersect(box).intersect(reach)
            async with undo_afterwards(
                self._tab, [holder := await embedded.element.evaluate_handle(_PIN_FIXED_ELEMENTS)]
            ):
                for part in wanted.tiles(screen):
                    if piece := await self._capture_tile(embedded, part, screen, holder):
                        taken.append((part, piece))
        return taken

    async def _capture_tile(self, embedded: Iframe, part: Box, screen: Box, holder: JSHandle) -> bytes | None:
        tab = self._tab

        async def on_screen() -> Box:
            at = await _get_content_box(embedded.element) or embedded.box
            return part.moved(at.x - embedded.box.x, at.y - embedded.box.y)

        before = await on_screen()
        if before != (seen := before.intersect(screen)):
            left, top = (seen.width != before.width) * before.x, (seen.height != before.height) * before.y
            await tab.call(_SCROLL_BY, left, top)
            await holder.evaluate(_APPLY_PINS)
        is_in_sight = await self.wait_for_render(embedded)
        await holder.evaluate(_APPLY_PINS)  # the page has heard of the scroll by now
        at = await on_screen()
        if embedded.frame.is_detached():
            return None
        # A page's edge is rounded up, and may be a pixel beyond the furthest that it scrolls.
        if (seen := at.intersect(screen)).width < at.width - 1 or seen.height < at.height - 1:
            tab.watch.warn("content_clipped", f"Part of the frame {embedded.frame.url} could not be scrolled to.")
            return None
        return await self.capture_region(seen) if is_in_sight and seen.has_area else None

    async def wait_for_render(self, embedded: Iframe) -> bool:
        """Returns whether any of it is in sight."""
        if is_in_sight := await self._wait_for_paint(embedded.frame, embedded.element):
            await RenderWaiter(self._tab, self._animations, embedded.frame).wait_for_viewport()
        return is_in_sight

    async def capture_region(self, seen: Box) -> bytes:
        """A part of the viewport."""
        # Nothing tells when another process's picture has arrived, but one that stays the same has.
        shot = last = b""
        for _ in range(_MAX_SHOTS):
            last, shot = shot, await self._shoot()
            if shot == last:
                break
        return await asyncio.to_thread(_crop, shot, seen.scaled(self._scale))

    async def _wait_for_paint(self, frame: Frame, element: ElementHandle) -> bool:
        """A frame out of sight is never painted."""
        if not await element.evaluate(_IS_IN_SIGHT):
            return False
        if frame not in self._tab.unresponsive_frames:
            with contextlib.suppress(PlaywrightError, TimeoutError):  # the drawing that follows warns of a silent one
                async with asyncio.timeout(STALL_S):
                    await frame.evaluate(_PAINTED)
                    for inner in frame.child_frames:
                        if inner.url and await (holder := await inner.frame_element()).evaluate(_IS_SHOWN):
                            await self._wait_for_paint(inner, holder)
        return True


@contextlib.asynccontextmanager
async def undo_afterwards(tab: Tab, changes: list[JSHandle]) -> AsyncIterator[None]:
    async def undo() -> None:
        for change in changes:
            with contextlib.suppress(PlaywrightError):  # its document has gone
                await change.evaluate("it => it.cancel()")

    try:
        yield
    except BaseException:
        tab.watch.spawn(undo())
        raise
    await undo()


def _crop(shot: bytes, box: Box) -> bytes:
    image = Image.open(io.BytesIO(shot))
    right, bottom = min(box.x + box.width, image.width), min(box.y + box.height, image.height)
    image.crop((box.x, box.y, right, bottom)).save(piece := io.BytesIO(), "png", compress_level=1)
    return piece.getvalue()

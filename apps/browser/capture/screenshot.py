"""Takes screenshots of the viewport, the whole page, an element or a rectangle."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from apps.browser.capture import iframes, stitch
from apps.browser.capture.adjustments import fixed_bars, overlays
from apps.browser.capture.adjustments.adjuster import PageAdjuster
from apps.browser.capture.embedded_pdfs import warn_about_embedded_pdfs
from apps.browser.capture.render_wait import RenderWaiter
from apps.browser.capture.screenshot_command import capture, capture_encoded, get_encoding
from apps.browser.capture.scroll_through import load_whole_page
from apps.browser.capture.secret_masking import mask_secrets
from apps.browser.chromium import memory_watchdog
from apps.browser.failures import job_failed, limit_exceeded
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page import scrolling
from apps.browser.page.geometry import Box, Element, Tiles, get_layout, get_visual_offset, get_zoom
from apps.browser.page.tab import Tab
from apps.jobspec import image_formats
from apps.jobspec.outputs import ScreenshotOptions

# Past its texture size or its memory for tiles, Chromium leaves parts blank or repeats them, and reports no error.
_MAX_TILE_SIDE = 16_000
_MAX_TILE_PIXELS = 24_000_000
_RESIZE_TRIES = 3
# Unlike its bounds, this is not changed by an endless animation of its transform.
_LAYOUT_SIZE = "element => [element.offsetWidth ?? element.clientWidth, element.offsetHeight ?? element.clientHeight]"
# Playwright's method for this waits for the element to be stable, which an animated one never is.
_INTO_VIEW = """element => element.scrollIntoView({block: "nearest", inline: "nearest", behavior: "instant"})"""
_IS_CLIPPED = """element => {
  const box = element.getBoundingClientRect();
  for (let node = element.parentElement; node && node !== document.documentElement; node = node.parentElement) {
    if (node === document.body || getComputedStyle(node).overflow === "visible") continue;
    const edge = node.getBoundingClientRect();
    if (Math.max(edge.top - box.top, box.bottom - edge.bottom, edge.left - box.left, box.right - edge.right) > 1)
      return true;
  }
  return window !== top && (box.height > innerHeight || box.width > innerWidth);
}"""


class _Viewport(NamedTuple):
    width: int
    height: int
    scale: float
    is_mobile: bool
    """Its screen shows a zoomed part of the layout viewport, and not that viewport pixel for pixel."""


class Screenshotter:
    def __init__(self, tab: Tab, builder: OutcomeBuilder, adjuster: PageAdjuster) -> None:
        metrics = tab.page.metrics
        self._tab = tab
        self._device = _Viewport(metrics["width"], metrics["height"], metrics["deviceScaleFactor"], metrics["mobile"])
        self._limits = builder.limits
        self._builder = builder
        self._adjuster = adjuster
        self._subject_size: list[int] | None = None
        self._has_zoomed_in = False

    async def take(self, options: ScreenshotOptions, element: Element | None = None) -> bytes:
        waiter = RenderWaiter(self._tab, options.animations)
        is_viewport = not (element or options.full_page or options.clip)
        if (
            is_viewport
            and not self._tab.page.main_frame.children
            and (early := await self._take_early(waiter, options))
        ):
            return early
        async with contextlib.nullcontext() if is_viewport else self._zoomed_in_for_iframes():
            for _ in range(_RESIZE_TRIES):
                self._subject_size = None
                data = await self._capture_box(options, await self._prepare_box(waiter, options, element))
                if not await self._has_subject_resized(element):
                    return data
        subject = "element" if element else "page"
        self._tab.monitor.warn("not_settled", f"The {subject} kept changing its size while it was captured.")
        return data

    @contextlib.asynccontextmanager
    async def _zoomed_in_for_iframes(self) -> AsyncIterator[None]:
        """Undo a mobile page's zoom meanwhile. A cross-site iframe is painted at that zoom, and would be blurred."""
        tab = self._tab
        zoom = await get_zoom(tab) if self._device.is_mobile and tab.page.main_frame.children else 1
        self._has_zoomed_in = zoom < 1
        if not self._has_zoomed_in:
            yield
            return
        await tab.session.send("Emulation.setPageScaleFactor", {"pageScaleFactor": 1})
        async with tab.restore_afterwards(
            lambda: tab.session.send("Emulation.setPageScaleFactor", {"pageScaleFactor": zoom})
        ):
            # An iframe's process learns of the zoom only once the page has been painted with it.
            await self._build_iframe_capturer("allow").wait_for_document_paint(tab.page.main_frame)
            yield

    async def _take_early(self, waiter: RenderWaiter, options: ScreenshotOptions) -> bytes | None:
        """Capture the viewport with no wait, since most pages are complete. Return None if this one was not."""
        self._check_size(self._device.width, self._device.height, options)
        async with mask_secrets(self._tab, self._builder):  # outside the checks, which would see it as a change
            if not await waiter.looks_rendered():
                return None
            async with _transparent_background(self._tab) if options.omit_background else contextlib.nullcontext():
                data = await self._capture_in_tiles(options, None)
            return data if await waiter.looks_rendered() else None

    async def _has_subject_resized(self, element: Element | None) -> bool:
        """Return true if the element or the full page no longer has the size that it was captured at."""
        if not (before := self._subject_size):
            return False
        return before != (
            await element.evaluate(_LAYOUT_SIZE) if element else [(await get_layout(self._tab))[0].height]
        )

    async def _capture_box(self, options: ScreenshotOptions, box: Box | None) -> bytes:
        self._check_size(*((box.width, box.height) if box else (self._device.width, self._device.height)), options)
        async with _transparent_background(self._tab) if options.omit_background else contextlib.nullcontext():
            return await self._capture_with_iframes(options, box)

    async def take_immediately(self) -> bytes:
        """Capture the viewport as it is now, without waiting for it to render."""
        self._check_size(self._device.width, self._device.height, options := ScreenshotOptions())
        return await self._capture_masked(options, None)

    async def take_transparent(
        self, box: Box, animations: str, gather: Callable[[iframes.IframeCapturer], Awaitable[Tiles]]
    ) -> bytes:
        """Return a PNG of the tiles of `box` that `gather` captures, transparent where the page paints nothing."""
        self._check_size(box.width, box.height, ScreenshotOptions())
        async with self._zoomed_in_for_iframes(), _transparent_background(self._tab):
            tiles = await gather(self._build_iframe_capturer(animations))
        size = self._scaled(box.width), self._scaled(box.height)
        return await asyncio.to_thread(stitch.overlay_tiles, size, self._position_tiles(tiles, box), {"format": "png"})

    async def _capture_with_iframes(self, options: ScreenshotOptions, box: Box | None) -> bytes:
        # After zooming in, most of the layout viewport is off the screen, and its iframes may not be painted.
        trusts_viewport = not self._has_zoomed_in
        if box is None or not (unpainted := await iframes.find_unpainted(self._tab, box, trusts_viewport)):
            return await self._capture_masked(options, box)
        _, viewport = await get_layout(self._tab)
        page = await self._capture_masked(ScreenshotOptions(omit_background=options.omit_background), box)
        capturer = self._build_iframe_capturer(options.animations)
        tiles = [tile for iframe in unpainted for tile in await capturer.capture_tiles(iframe, box)]
        tiles = self._position_tiles(tiles, box)
        # The part in the viewport was painted, and includes the fixed elements in front of the iframe.
        in_view = viewport.intersect(box).moved(-box.x, -box.y).scaled(self._device.scale)
        spared = in_view if trusts_viewport else None
        return await asyncio.to_thread(stitch.overlay_tiles, page, tiles, get_encoding(options), spared)

    def _build_iframe_capturer(self, animations: str) -> iframes.IframeCapturer:
        async def shoot() -> bytes:
            viewport = (await get_layout(self._tab))[1] if self._device.is_mobile else None
            return await self._capture_masked(ScreenshotOptions(), viewport)

        return iframes.IframeCapturer(self._tab, animations, self._device.scale, shoot)

    def _position_tiles(self, tiles: Tiles, box: Box) -> Tiles:
        """Convert each tile's position on the page to its position in the image of `box`."""
        return [(position.moved(-box.x, -box.y).scaled(self._device.scale), data) for position, data in tiles]

    def _check_size(self, width: int, height: int, options: ScreenshotOptions) -> None:
        width, height = self._scaled(width), self._scaled(height)
        subject = f"The screenshot would be {width} by {height} pixels"
        if width * height > (limit := self._limits.screenshot_megapixels) * 1_000_000:
            raise limit_exceeded("screenshot_megapixels", limit, subject)
        if error := image_formats.get_size_error(options.format, width, height):
            raise job_failed("too_large_for_webp" if options.format == "webp" else "too_large_for_jpeg", error)

    def _scaled(self, length: float) -> int:
        return image_formats.to_device_pixels(length, self._device.scale)

    async def _prepare_box(
        self, waiter: RenderWaiter, options: ScreenshotOptions, element: Element | None
    ) -> Box | None:
        """Wait for the requested area to render, and return its box. None means the viewport."""
        if element:
            return await self._prepare_element_box(waiter, element)
        if not (options.full_page or options.clip):
            await self._prepare_viewport(waiter, None)
            return None
        width = (await get_layout(self._tab))[1].width if self._device.is_mobile else self._device.width
        tallest = self._limits.screenshot_megapixels * 1_000_000 // (width * self._device.scale**2)
        clip = Box.enclosing(**options.clip.model_dump()) if options.clip else None
        if clip and clip == clip.intersect((await get_layout(self._tab))[1]):
            await self._prepare_viewport(waiter, clip)
            return clip
        loaded = await load_whole_page(self._adjuster, waiter, tallest, from_top=not clip)
        if loaded.has_fixed and not clip:
            await fixed_bars.arrange_for_full_page(self._adjuster.overrides)
        if loaded.has_plugin or self._tab.page.main_frame.children:
            await warn_about_embedded_pdfs(self._tab, clip)
        page, _ = await get_layout(self._tab)
        if clip:
            return _clip_to_page(self._tab, clip, page, "`clip`")
        if await scrolling.has_hidden_overflow(self._tab):
            message = "The page scrolls inside an element; a taller `viewport` shows more of it."
            self._tab.monitor.warn("content_clipped", message)
        self._subject_size = None if loaded.end else [page.height]
        return page._replace(height=min(page.height, int(loaded.end or page.height)))

    async def _prepare_viewport(self, waiter: RenderWaiter, clip: Box | None) -> None:
        await waiter.wait_for_viewport()
        await self._adjuster.hider.hide()
        await warn_about_embedded_pdfs(self._tab, clip or (await get_layout(self._tab))[1])

    async def _prepare_element_box(self, waiter: RenderWaiter, element: Element) -> Box:
        await element.wait_until_attached()
        await waiter.wait_for_viewport()  # an animation may be what gives the element its size
        await element.wait_until_visible()
        await element.evaluate(_INTO_VIEW)
        if (size := await element.get_bounds()) and size.height > self._device.height:
            await load_whole_page(self._adjuster, waiter, math.inf)
        else:
            await waiter.wait_for_viewport()
            await self._adjuster.hider.hide()
        await overlays.hide_overlays(self._adjuster.overrides, element)
        if await scrolling.has_hidden_overflow(self._tab, element):
            self._tab.monitor.warn(
                "content_clipped", "The element scrolls; what is behind its scroll bar is not shown."
            )
        if await element.evaluate(_IS_CLIPPED):
            self._tab.monitor.warn("content_clipped", "Part of the element is hidden by an element or frame around it.")
        self._subject_size = await element.evaluate(_LAYOUT_SIZE)
        if not (bounds := await element.get_bounds()):
            raise job_failed("capture_failed", "The element was no longer visible.")
        page, viewport = await get_layout(self._tab)
        right, down = await get_visual_offset(self._tab.session) if self._device.is_mobile else (0, 0)
        box = Box.enclosing(bounds.x + right + viewport.x, bounds.y + down + viewport.y, bounds.width, bounds.height)
        await warn_about_embedded_pdfs(self._tab, box)
        return _clip_to_page(self._tab, box, page, "The element")

    async def _capture_masked(self, options: ScreenshotOptions, box: Box | None) -> bytes:
        async with mask_secrets(self._tab, self._builder):
            return await self._capture_in_tiles(options, box)

    async def _capture_in_tiles(self, options: ScreenshotOptions, box: Box | None) -> bytes:
        device, encoding = self._device, get_encoding(options)
        is_one_tile = device.width * device.height * device.scale**2 <= _MAX_TILE_PIXELS
        if box is None and is_one_tile and (device.scale == 1 or device.is_mobile):
            return await capture_encoded(self._tab, {}, options)
        _, viewport = await get_layout(self._tab)
        box = box or viewport._replace(width=device.width, height=device.height)
        beyond = {"captureBeyondViewport": box != box.intersect(viewport)}
        rows = self._split_into_tiles(box)
        with memory_watchdog.large_capture():
            if rows == [[box]]:
                return await capture_encoded(self._tab, beyond | box.as_clip(), options)
            images = [[await capture(self._tab, beyond | tile.as_clip()) for tile in row] for row in rows]
        return await asyncio.to_thread(stitch.stitch_grid, images, encoding, options.omit_background)

    def _split_into_tiles(self, box: Box) -> list[list[Box]]:
        """Split the box into a grid. Sides are multiples of 100, so tiles meet on device pixels at usual scales."""
        scale = self._device.scale
        side = int(_MAX_TILE_SIDE / scale) // 100 * 100
        across = min(box.width, side)
        down = min(side, int(_MAX_TILE_PIXELS / scale**2 / across) // 100 * 100)
        return [row.tiles(row._replace(width=across)) for row in box.tiles(box._replace(height=down))]


@contextlib.asynccontextmanager
async def _transparent_background(tab: Tab) -> AsyncIterator[None]:
    await tab.session.send("Emulation.setDefaultBackgroundColorOverride", {"color": dict.fromkeys("rgba", 0)})
    try:
        yield
    finally:
        tab.session.post("Emulation.setDefaultBackgroundColorOverride")


def _clip_to_page(tab: Tab, box: Box, page: Box, subject: str) -> Box:
    visible = box.intersect(page)
    size = f"the page, which is {page.width} by {page.height} pixels"
    if not visible.has_area:
        raise job_failed("capture_failed", f"{subject} lies outside {size}.")
    if visible != box:
        tab.monitor.warn("content_clipped", f"{subject} reaches beyond {size}.")
    return visible

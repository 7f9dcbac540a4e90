"""Prints out-of-process iframes, which the headless shell leaves blank, by replacing each with a screenshot.

The screenshot is of the iframe alone, at the size that it has on the paper.
"""

import base64
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

from apps.browser.capture import iframes
from apps.browser.capture.adjustments.top_layer import MOVE_TO_TOP_LAYER
from apps.browser.capture.iframes import Iframe, IframeCapturer
from apps.browser.capture.screen_query import SCREEN_QUERY
from apps.browser.capture.screenshot import Screenshotter
from apps.browser.cdp.frame import Frame
from apps.browser.cdp.javascript import RemoteObject
from apps.browser.failures import BrowserError
from apps.browser.page.geometry import Box, Tiles, get_layout
from apps.browser.page.tab import Tab

_MEASURE_ON_PAPER = f"""iframe => {{
  const measure = () => {{
    const style = getComputedStyle(iframe), padding = side => parseFloat(style[`padding${{side}}`]);
    const width = iframe.clientWidth - padding("Left") - padding("Right");
    return [width, iframe.clientHeight - padding("Top") - padding("Bottom")].map(Math.round);
  }};
  const query = {SCREEN_QUERY};
  const gauge = {{size: measure(), cancel: () => query.onchange = null}};
  query.onchange = ({{matches}}) => {{ if (!matches) gauge.size = measure(); }};
  return gauge;
}}"""
_SET_BACKGROUND = """async (iframe, src) => {
  await Object.assign(new Image(), {src}).decode();  // the page's security policy may refuse it
  const before = iframe.style.cssText;
  iframe.style.setProperty("background", `url(${src}) 0 0 / contain no-repeat content-box`, "important");
  iframe.style.setProperty("print-color-adjust", "exact", "important");
  iframe.style.setProperty("transition", "none", "important");
  getComputedStyle(iframe).backgroundImage;
  return {cancel: () => iframe.style.cssText = before};
}"""


async def find_unprintable(tab: Tab) -> list[Iframe]:
    """Return the iframes that would be blank in a PDF. The full browser prints them all."""
    if not (tab.page.main_frame.children and tab.context.is_headless_shell):
        return []
    return await iframes.find_outermost(tab.page.main_frame, _is_in_another_process, (await get_layout(tab))[1])


async def _is_in_another_process(frame: Frame, _: RemoteObject) -> bool:
    return frame.is_out_of_process


async def print_with_screenshots(
    tab: Tab,
    blank: list[Iframe],
    screenshotter: Screenshotter,
    animations: str,
    reprint: Callable[..., Awaitable[bytes]],
) -> bytes:
    """Print with a screenshot as each blank iframe's background. `reprint` takes the PDF options to change."""
    changes: list[RemoteObject] = []
    gauges: dict[Iframe, RemoteObject] = {}
    sizes: dict[Iframe, list[int]] = {}
    async with iframes.undo_afterwards(tab, changes):
        for iframe in blank:
            with contextlib.suppress(BrowserError):  # a removed iframe gets a warning below
                gauges[iframe] = await iframe.element.evaluate_handle(_MEASURE_ON_PAPER)
                changes.append(gauges[iframe])
        await reprint(page_ranges="1")  # lays the page out on the paper, where the iframes are measured
        for iframe, gauge in gauges.items():
            with contextlib.suppress(BrowserError):
                size = await gauge.evaluate("gauge => gauge.size")
                if (box := Box(0, 0, *size)).has_area:
                    capture = partial(_capture_tiles, tab, iframe, box)
                    picture = await screenshotter.take_transparent(box, animations, capture)
                    source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
                    changes.append(await iframe.element.evaluate_handle(_SET_BACKGROUND, source))
                sizes[iframe] = size
        data = await reprint()
        for iframe in blank:
            url = iframe.frame.url
            if iframe not in sizes or iframe.frame.is_detached:
                tab.monitor.warn("content_clipped", f"The frame {url} could not be printed, and is blank.")
            elif await gauges[iframe].evaluate("gauge => gauge.size") != sizes[iframe]:
                tab.monitor.warn("content_clipped", f"The picture of the frame {url} may not fill its place.")
    return data


async def _capture_tiles(tab: Tab, iframe: Iframe, box: Box, capturer: IframeCapturer) -> Tiles:
    screen = (await get_layout(tab))[1]._replace(x=0, y=0)
    lifts: list[RemoteObject] = []
    tiles = []
    async with iframes.undo_afterwards(tab, lifts):
        lifts.append(await iframe.element.evaluate_handle(MOVE_TO_TOP_LAYER, [box.width, box.height]))
        ancestor = iframe.frame.parent
        while ancestor and ancestor.parent:
            element = await ancestor.get_owner_element()
            lifts.append(await element.evaluate_handle(MOVE_TO_TOP_LAYER, [screen.width, screen.height]))
            ancestor = ancestor.parent
        for part in box.tiles(screen):
            await lifts[0].evaluate("(lift, to) => lift.move(...to)", [-part.x, -part.y])
            if not await capturer.wait_for_render(iframe):
                tab.monitor.warn("content_clipped", f"Part of the frame {iframe.frame.url} could not be printed.")
            tiles.append((part, await capturer.capture_region(part._replace(x=0, y=0))))
    return tiles

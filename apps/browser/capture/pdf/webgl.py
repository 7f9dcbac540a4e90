"""Prints WebGL canvases, by replacing each with a screenshot of it for as long as the page is being printed.

Without `preserveDrawingBuffer`, only the compositor still has a canvas's picture, and printing does not use that.
"""

import base64
from functools import partial

from apps.browser.capture import iframes
from apps.browser.capture.adjustments.overrides import OVERRIDES, StyleOverrides, in_frames
from apps.browser.capture.adjustments.top_layer import MOVE_TO_TOP_LAYER
from apps.browser.capture.render_wait import STALL_S
from apps.browser.capture.screen_query import SCREEN_QUERY
from apps.browser.capture.screenshot import Screenshotter
from apps.browser.cdp.frame import Frame
from apps.browser.cdp.javascript import RemoteObject
from apps.browser.failures import BrowserError, best_effort
from apps.browser.page.geometry import Box, Tiles, get_layout
from apps.browser.page.scripts import ELEMENTS
from apps.browser.page.tab import Tab

_MAX_TILES = 40
_HELPERS = """
  const readPixels = canvas => {
    const context = new OffscreenCanvas(64, 64).getContext("2d", {willReadFrequently: true});
    context.drawImage(canvas, 0, 0, 64, 64);
    return context.getImageData(0, 0, 64, 64).data;
  };
  const getContentSize = element => {
    const style = getComputedStyle(element), padding = side => parseFloat(style[`padding${side}`]);
    return [element.clientWidth - padding("Left") - padding("Right"),
      element.clientHeight - padding("Top") - padding("Bottom")].map(Math.round);
  };
"""
# `getContext` would create a context on a canvas that has none, and the page could then not choose another kind. So an
# empty canvas is asked only if there are so many that a screenshot of each would be slow.
_FIND = f"""() => {{
  {ELEMENTS}{OVERRIDES}{_HELPERS}
  const MAX_UNKNOWN = 4;
  const canvases = elements().filter(element => element instanceof HTMLCanvasElement && element.width && element.height
    && element.checkVisibility({{visibilityProperty: true, opacityProperty: true}})
    && Math.min(...getContentSize(element)) > 1);
  const unlessRefused = test => canvas => {{  // a canvas that is tainted, or transferred to a worker, prints as it is
    try {{ return test(canvas); }} catch {{ return false; }}
  }};
  const empty = new Set(canvases.filter(unlessRefused(canvas => !readPixels(canvas).some(Boolean))));
  const losesPicture = canvas => {{
    if (empty.has(canvas) && empty.size <= MAX_UNKNOWN) return true;
    if (canvas.getContext("2d")) return false;
    const context = canvas.getContext("webgl2") ?? canvas.getContext("webgl");
    return !context?.getContextAttributes()?.preserveDrawingBuffer;
  }};
  return (overrides.canvases = canvases.filter(unlessRefused(losesPicture))).map(getContentSize);
}}"""
# A copy keeps the canvas's place in the layout, so that the page has no reason to resize it.
_LIFT = f"""(index, size) => {{
  const canvas = overrides.canvases[index], copy = canvas.cloneNode();
  canvas.after(copy);
  overrides.undo.push(() => copy.remove());
  const {{move, cancel}} = ({MOVE_TO_TOP_LAYER})(canvas, size, true);
  overrides.undo.push(cancel);
  overrides.lift = {{move, cancel: () => overrides.undo.splice(-2).reverse().forEach(step => step())}};
}}"""
_LIFT_IFRAME = f"""iframe => {{
  {_HELPERS}
  const size = getContentSize(iframe);
  return {{size, ...({MOVE_TO_TOP_LAYER})(iframe, size, true)}};
}}"""
# Unlike a background image, this needs no permission from a Content Security Policy.
_REPLACE_WHILE_PRINTING = f"""async (index, png) => {{
  {_HELPERS}
  const canvas = overrides.canvases[index], listeners = new AbortController();
  const picture = await createImageBitmap(new Blob([Uint8Array.from(atob(png), byte => byte.charCodeAt(0))]));
  let copy;
  const paint = () => {{
    const isEmpty = copy?.width && copy.height && !readPixels(copy).some(Boolean);
    if (isEmpty) copy.getContext("2d").drawImage(picture, 0, 0, copy.width, copy.height);
  }};
  // The page's own listeners run first as the paper is laid out, and may clear the copy by resizing it.
  const query = {SCREEN_QUERY};
  query.addEventListener("change", paint, {{signal: listeners.signal}});
  addEventListener("beforeprint", () => {{
    const isRedrawn = canvas.width && canvas.height && readPixels(canvas).some((value, at) => value && at % 4 < 3);
    if (isRedrawn || !canvas.isConnected) return;
    copy = canvas.cloneNode();
    paint();
    canvas.replaceWith(copy);
  }}, {{signal: listeners.signal}});
  addEventListener("afterprint", () => copy?.replaceWith(canvas), {{signal: listeners.signal, capture: true}});
  overrides.undo.push(() => (listeners.abort(), copy?.replaceWith(canvas)));
}}"""


async def prepare_canvases(overrides: StyleOverrides, screenshotter: Screenshotter, animations: str) -> None:
    """Take a screenshot of each canvas that would be blank on paper, for the prints that follow."""
    tab = overrides.tab
    found = await in_frames(tab, lambda frame: overrides.call(_FIND, frame=frame), partial(_is_printed, tab))
    for frame, sizes in found.items():
        if not (sizes and await _is_shown(frame)):
            continue
        for index, size in enumerate(sizes):
            box = Box(0, 0, *size)
            try:
                picture = await screenshotter.take_transparent(
                    box, animations, partial(_capture, tab, frame, index, box)
                )
                await frame.call(_REPLACE_WHILE_PRINTING, index, base64.b64encode(picture).decode())
            except BrowserError:
                tab.monitor.warn("content_clipped", f"A canvas of {frame.url} could not be printed, and may be blank.")


def _list_iframes(frame: Frame) -> list[Frame]:
    """Return the frame and its ancestors, without the main frame."""
    return [frame, *_list_iframes(frame.parent)] if frame.parent else []


def _is_printed(tab: Tab, frame: Frame) -> bool:
    """Return false for a frame that is replaced with a screenshot as a whole."""
    return not (tab.context.is_headless_shell and any(iframe.is_out_of_process for iframe in _list_iframes(frame)))


async def _is_shown(frame: Frame) -> bool:
    async with best_effort(STALL_S):  # it has been removed
        owners = [await iframe.get_owner_element() for iframe in _list_iframes(frame)]
        return all([await owner.evaluate(iframes.IS_SHOWN) for owner in owners])
    return False


async def _capture(tab: Tab, frame: Frame, index: int, box: Box, capturer: iframes.IframeCapturer) -> Tiles:
    window = (await get_layout(tab))[1]._replace(x=0, y=0)
    lifts: list[RemoteObject] = []
    tiles = []
    async with iframes.undo_afterwards(tab, lifts):
        for iframe in _list_iframes(frame):
            lifts.append(await (await iframe.get_owner_element()).evaluate_handle(_LIFT_IFRAME))
            window = window.intersect(Box(0, 0, *await lifts[-1].evaluate("lift => lift.size")))
        if not window.has_area or len(parts := box.tiles(window)) > _MAX_TILES:
            raise BrowserError("The canvas is far larger than its frame.")
        await frame.call(_LIFT, index, [box.width, box.height])
        async with tab.restore_afterwards(lambda: frame.call("() => globalThis.overrides?.lift.cancel()")):
            for part in parts:
                await frame.call("(left, top) => overrides.lift.move(left, top)", -part.x, -part.y)
                if frame.parent:
                    await capturer.wait_for_paint(frame, await frame.get_owner_element())
                tiles.append((part, await capturer.capture_region(part._replace(x=0, y=0))))
    return tiles

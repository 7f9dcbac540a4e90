"""The headless shell prints no frame that is in another process, so a picture of each stands in for it.

The picture is of the frame alone, at the size that it has on the paper.
"""

import base64
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

from playwright.async_api import ElementHandle, Frame, JSHandle
from playwright.async_api import Error as PlaywrightError

from apps.browser.capture import iframes
from apps.browser.capture.iframes import Iframe, IframeCapturer
from apps.browser.capture.screenshot import Screenshotter
from apps.browser.page.geometry import Box, get_layout
from apps.browser.page.tab import Tab

# Only a listener that printing itself calls sees the page as it is laid out on the paper.
_MEASURE_ON_PAPER = """it => {
  const measure = () => {
    const style = getComputedStyle(it), padding = side => parseFloat(style[`padding${side}`]);
    return [it.clientWidth - padding("Left") - padding("Right"), it.clientHeight - padding("Top") - padding("Bottom")]
      .map(Math.round);
  };
  const query = matchMedia(`(width: ${innerWidth}px) and (height: ${innerHeight}px)`);
  const isDeaf = matchMedia("(scripting: none)").matches;
  const isFluid = ["width", "max-width"].some(name => /%/.test(it.computedStyleMap().get(name)));
  const gauge = {size: measure(), isSure: !(isDeaf && isFluid), cancel: () => query.onchange = null};
  query.onchange = ({matches}) => { if (!matches) gauge.size = measure(); };
  return gauge;
}"""
# In the top layer nothing clips, fades or covers it, and unlike a move in the document that does not load it again.
_MOVE_TO_TOP_LAYER = """(it, [width, height]) => {
  const {background, colorScheme, zoom} = getComputedStyle(it), [x, y] = [scrollX, scrollY];
  const sheet = new CSSStyleSheet(), roots = new Set([document, it.getRootNode()]);
  const important = rules => rules.replaceAll(";", " !important;");
  const own = `all: initial; display: block; position: fixed; width: ${width}px; height: ${height}px;
    background: ${background}; color-scheme: ${colorScheme}; zoom: ${zoom / it.currentCSSZoom};`;
  const move = (left, top) => sheet.replaceSync(`@layer {
    [data-loadline-lifted] { ${important(`${own} left: ${left}px; top: ${top}px;`)} }
    :root, body { ${important("background: none; color-scheme: light; transition: none;")} }
    :root, ::backdrop, :is(:modal, :popover-open):not([data-loadline-lifted]) { opacity: 0 !important }
  }`);
  move(0, 0);
  it.popover = "manual";
  it.showPopover();
  it.toggleAttribute("data-loadline-lifted");
  for (const root of roots) root.adoptedStyleSheets.push(sheet);
  const cancel = () => {
    it.popover = null;
    it.removeAttribute("data-loadline-lifted");
    for (const root of roots) root.adoptedStyleSheets = root.adoptedStyleSheets.filter(other => other !== sheet);
    for (const fade of document.documentElement.getAnimations()) if (fade instanceof CSSTransition) fade.finish();
    scrollTo({left: x, top: y, behavior: "instant"});
  };
  return {move, cancel};
}"""
_SET_BACKGROUND = """async (it, src) => {
  await Object.assign(new Image(), {src}).decode();  // the page's security policy may refuse it
  const before = it.style.cssText;
  it.style.setProperty("background", `url(${src}) 0 0 / contain no-repeat content-box`, "important");
  it.style.setProperty("print-color-adjust", "exact", "important");
  it.style.setProperty("transition", "none", "important");
  getComputedStyle(it).backgroundImage;
  return {cancel: () => it.style.cssText = before};
}"""


async def find_unprintable(tab: Tab) -> list[Iframe]:
    """The full browser prints every frame."""
    if not tab.page.main_frame.child_frames:
        return []
    if not (await tab.session.send("Browser.getVersion"))["product"].startswith("Headless"):
        return []
    return await iframes.find_outermost(tab.page.main_frame, _is_in_another_process, (await get_layout(tab))[1])


async def _is_in_another_process(frame: Frame, _: ElementHandle) -> bool:
    try:
        await frame.page.context.new_cdp_session(frame)  # it ends with the context; to detach would wait for the frame
    except PlaywrightError:
        return False
    return True


async def print_with_screenshots(
    tab: Tab,
    blank: list[Iframe],
    camera: Screenshotter,
    animations: str,
    rehearse: Callable[[], Awaitable[bytes]],
    print_out: Callable[[], Awaitable[bytes]],
) -> bytes:
    """`rehearse` lays the page out as `print_out` will. Each picture is its frame's background."""
    changes: list[JSHandle] = []
    gauges: dict[Iframe, JSHandle] = {}
    sizes: dict[Iframe, list[int]] = {}
    async with iframes.undo_afterwards(tab, changes):
        for it in blank:
            with contextlib.suppress(PlaywrightError):  # one that has gone is warned of below
                gauges[it] = await it.element.evaluate_handle(_MEASURE_ON_PAPER)
                changes.append(gauges[it])
        await rehearse()
        for it, gauge in gauges.items():
            with contextlib.suppress(PlaywrightError):
                size = await gauge.evaluate("it => it.size")
                if (box := Box(0, 0, *size)).has_area:
                    picture = await camera.take_transparent(tab, box, animations, partial(_capture_tiles, tab, it, box))
                    source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
                    changes.append(await it.element.evaluate_handle(_SET_BACKGROUND, source))
                sizes[it] = size
        data = await print_out()
        for it in blank:
            if it not in sizes or it.frame.is_detached():
                tab.watch.warn("content_clipped", f"The frame {it.frame.url} could not be printed, and is blank.")
            elif await gauges[it].evaluate("it => it.isSure && it.size") != sizes[it]:
                tab.watch.warn("content_clipped", f"The picture of the frame {it.frame.url} may not fill its place.")
    return data


async def _capture_tiles(tab: Tab, embedded: Iframe, box: Box, photographer: IframeCapturer) -> list[tuple[Box, bytes]]:
    screen = (await get_layout(tab))[1]._replace(x=0, y=0)
    lifts: list[JSHandle] = []
    taken = []
    async with iframes.undo_afterwards(tab, lifts):
        lifts.append(await embedded.element.evaluate_handle(_MOVE_TO_TOP_LAYER, [box.width, box.height]))
        around = embedded.frame.parent_frame
        while around and around.parent_frame:
            lifts.append(
                await (await around.frame_element()).evaluate_handle(_MOVE_TO_TOP_LAYER, [screen.width, screen.height])
            )
            around = around.parent_frame
        for part in box.tiles(screen):
            await lifts[0].evaluate("(it, to) => it.move(...to)", [-part.x, -part.y])
            if not await photographer.wait_for_render(embedded):
                tab.watch.warn("content_clipped", f"Part of the frame {embedded.frame.url} could not be printed.")
            taken.append((part, await photographer.capture_region(part._replace(x=0, y=0))))
    return taken

"""Scrolls through a page before all of it is captured, so that it loads and shows its lazy content."""

import asyncio
import time
from dataclasses import dataclass

from apps.browser.capture.adjustments import scroll_reveal
from apps.browser.capture.adjustments.adjuster import PageAdjuster
from apps.browser.capture.adjustments.overrides import OVERRIDES
from apps.browser.capture.render_wait import RenderWaiter
from apps.browser.page.scripts import ELEMENTS
from apps.browser.page.tab import Tab

MAX_SCROLL_ROUNDS = 10
"""How many times a page may grow when it is scrolled to its end."""
MAX_GROWTH_PIXELS = 30_000
"""How much it may grow in total."""

_REQUESTS_S = 3
_POLL_S = 0.03
_CONTENT_TYPES = ("image", "xhr", "fetch", "document", "script", "stylesheet")
_LOAD_LAZY_CONTENT = f"""async () => {{
  {ELEMENTS}
  const names = new Set(), root = document.scrollingElement ?? document.documentElement;
  let changed = false, hasFixed = false;
  for (const element of elements()) {{
    const {{contentVisibility, position}} = getComputedStyle(element);
    names.add(element.localName);
    hasFixed ||= position === "fixed" || position === "sticky";
    if (element.loading === "lazy" && element.checkVisibility())
      element.loading = "eager", changed ||= !element.complete;
    if (contentVisibility === "auto")
      element.style?.setProperty("content-visibility", "visible", "important"), changed = true;
  }}
  return {{
    changed, hasFixed, hasCanvas: names.has("canvas"), hasPlugin: names.has("embed") || names.has("object"),
    mayRunScripts: !matchMedia("(scripting: none)").matches,
    wide: root.scrollWidth > innerWidth, height: root.scrollHeight, x: scrollX, y: scrollY, viewport: innerHeight,
  }};
}}"""
_SCROLL_TO_TOP = f"""() => {{
  {OVERRIDES}
  const top = scrollY;
  overrides.undo.push(() => scrollTo({{top, behavior: "instant"}}));
  scrollTo({{top: 0, behavior: "instant"}});
}}"""
_HEIGHT = "() => (document.scrollingElement ?? document.documentElement).scrollHeight"
# With a null `left` it scrolls horizontally too. A right-to-left page scrolls to negative positions.
_SCROLL = """async (left, from, to) => {
  const page = document.scrollingElement ?? document.documentElement;
  const step = getComputedStyle(document.body ?? page).direction === "rtl" ? -innerWidth : innerWidth;
  const columns = Array.from({length: Math.min(20, Math.ceil(page.scrollWidth / innerWidth))}, (_, at) => at * step);
  for (let top = from; ; top += innerHeight) {
    for (const x of left === null ? columns : [left]) {
      scrollTo({left: x, top: Math.min(top, to), behavior: "instant"});
      await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    }
    if (top >= to) break;
  }
  await new Promise(done => requestAnimationFrame(() => setTimeout(done, 30)));
}"""


@dataclass(frozen=True)
class LoadedPage:
    """What a page has in it. A capture skips the adjustments that it does not need."""

    end: float | None
    """The height at which an endless page was cut."""
    has_fixed: bool
    """It has a fixed or a sticky element."""
    has_canvas: bool
    has_plugin: bool
    """It has an `<embed>` or an `<object>`."""


async def load_whole_page(
    adjuster: PageAdjuster, waiter: RenderWaiter, tallest: float, from_top: bool = False
) -> LoadedPage:
    """Scroll through the page to load and show its lazy content. With `from_top`, stay at the top for the capture."""
    overrides, tab = adjuster.overrides, adjuster.overrides.tab
    await tab.wait_for_redirect()
    await waiter.wait_for_page()
    await adjuster.hider.hide()
    page = await tab.call(_LOAD_LAZY_CONTENT)
    if from_top and page["y"]:
        await overrides.call(_SCROLL_TO_TOP)
        page["y"] = 0
    if page["changed"]:
        await waiter.wait_for_page()
        page = await tab.call(_LOAD_LAZY_CONTENT)
    end, height = None, page["height"]
    can_scroll = (page["wide"] or page["viewport"] < height) and height <= tallest
    if can_scroll and page["mayRunScripts"] and await tab.has_scripts():
        await scroll_reveal.watch(overrides)
        end = await _scroll_through(tab, height, min(height + MAX_GROWTH_PIXELS, tallest))
        await tab.call(_SCROLL, page["x"], page["y"], page["y"])
        page = await tab.call(_LOAD_LAZY_CONTENT)
        await waiter.wait_for_page()
        if await scroll_reveal.reveal(overrides):
            page = await tab.call(_LOAD_LAZY_CONTENT)
            await waiter.wait_for_page()
        await adjuster.hider.hide()
    return LoadedPage(end, page["hasFixed"], page["hasCanvas"], page["hasPlugin"])


async def _scroll_through(tab: Tab, height: float, bound: float) -> float | None:
    top = 0.0
    for _ in range(MAX_SCROLL_ROUNDS):
        began = time.monotonic()
        await tab.call(_SCROLL, None, top, height)
        deadline = time.monotonic() + _REQUESTS_S
        while tab.monitor.pending(_CONTENT_TYPES, began) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
        await tab.call(_SCROLL, 0, height, height)
        top, height = height, await tab.call(_HEIGHT)
        if height <= top:
            return None
        if height > bound:
            break
    end = min(height, bound)
    tab.monitor.warn("page_truncated", f"The page keeps growing as it is scrolled. It was followed for {end:.0f} px.")
    return end

"""Scrolls through a page before all of it is captured, so that it loads and shows its lazy content."""

import asyncio
import time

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
  for (const element of elements()) {{
    if (element.loading === "lazy" && element.checkVisibility()) element.loading = "eager";
    if (getComputedStyle(element).contentVisibility === "auto")
      element.style?.setProperty("content-visibility", "visible", "important");
  }}
  const scripted = document.scripts.length + window.length > 0 && !matchMedia("(scripting: none)").matches;
  const wide = (document.scrollingElement ?? document.documentElement).scrollWidth > innerWidth;
  return {{scripted, wide, x: scrollX, y: scrollY, viewport: innerHeight}};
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


async def load_whole_page(tab: Tab, waiter: RenderWaiter, tallest: float) -> float | None:
    """Scroll through the page to load its lazy content. Return the height at which an endless page was cut."""
    await tab.wait_for_redirect()
    start = await tab.call(_LOAD_LAZY_CONTENT)
    await waiter.wait_for_page()
    height, end = await tab.call(_HEIGHT), None
    if start["scripted"] and (start["wide"] or start["viewport"] < height) and height <= tallest:
        end = await _scroll_through(tab, height, min(height + MAX_GROWTH_PIXELS, tallest))
        await tab.call(_SCROLL, start["x"], start["y"], start["y"])
        await tab.call(_LOAD_LAZY_CONTENT)
        await waiter.wait_for_page()
    return end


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

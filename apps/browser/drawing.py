"""Gets a page fully drawn before it is captured."""

import asyncio
import time

from playwright.async_api import Request

from apps.browser.tab import FONT_S, Tab

FEED_ROUNDS = 10
"""How often a page may grow on being scrolled to its end."""
FEED_PIXELS = 30_000
"""How much it may grow in all."""

_REQUESTS_S = 3
_POLL_S = 0.03
_CONTENT = ("image", "xhr", "fetch", "document", "script", "stylesheet")
_ELEMENTS = """
  const elements = (root = document) =>
    [...root.querySelectorAll("*")].flatMap(it => it.shadowRoot ? [it, ...elements(it.shadowRoot)] : it);
"""
_FONTS_LOADING = """() => {
  document.documentElement?.getBoundingClientRect();  // fonts are asked for as text is laid out
  return document.fonts.status === "loading";
}"""
_IMAGES = f"""async everywhere => {{
  {_ELEMENTS}
  const inSight = image => {{
    const box = image.getBoundingClientRect();
    return box.bottom >= 0 && box.right >= 0 && box.top <= innerHeight && box.left <= innerWidth;
  }};
  const late = elements().filter(it => it.localName === "img" && !it.complete && it.checkVisibility())
    .filter(image => everywhere || inSight(image));
  for (const image of late) image.loading = "eager";
  await Promise.allSettled(late.map(image => image.decode()));
}}"""
_WAKE = f"""async () => {{
  {_ELEMENTS}
  const frames = [];
  let inner = false;
  for (const it of elements()) {{
    if (it.loading === "lazy" && it.checkVisibility()) {{
      if (it.contentDocument?.URL === "about:blank" && it.src.startsWith("http"))
        frames.push(new Promise(done => it.addEventListener("load", done)));
      it.loading = "eager";
    }}
    const style = getComputedStyle(it);
    if (style.contentVisibility === "auto") it.style?.setProperty("content-visibility", "visible", "important");
    inner ||= it !== document.scrollingElement && /auto|scroll/.test(style.overflowY)
      && it.clientHeight > innerHeight / 2 && it.clientWidth > innerWidth / 2 && it.scrollHeight > it.clientHeight + 50;
  }}
  const scripted = document.scripts.length > 0 && !matchMedia("(scripting: none)").matches;
  if (!matchMedia("(scripting: none)").matches) await Promise.all(frames);
  return {{inner, scripted, x: scrollX, y: scrollY, viewport: innerHeight}};
}}"""
_HEIGHT = "() => (document.scrollingElement ?? document.documentElement).scrollHeight"
# Observers hear of a position in a task that follows its frame.
_SCROLL = """async (left, from, to) => {
  for (let top = from; ; top += innerHeight) {
    scrollTo({left, top: Math.min(top, to), behavior: "instant"});
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    if (top >= to) break;
  }
  await new Promise(done => requestAnimationFrame(() => setTimeout(done, 30)));
}"""


async def finish_viewport(tab: Tab) -> None:
    if tab.drawing:
        await _images(tab, everywhere=False)
        await _fonts(tab)


async def finish_page(tab: Tab, tallest: float) -> float | None:
    """Brings out what loads only when scrolled to. Returns the height at which an endless page was left."""
    began = time.monotonic()
    start = await tab.call(_WAKE)
    await _images(tab, everywhere=True)
    height, end = await tab.call(_HEIGHT), None
    if start["scripted"] and start["viewport"] < height <= tallest:
        end = await _scroll_through(tab, height, min(height + FEED_PIXELS, tallest))
        await tab.call(_SCROLL, start["x"], start["y"], start["y"])
        await tab.call(_WAKE)
        await _images(tab, everywhere=True)
    for late in await _answers(tab, ("image",), began):  # backgrounds, which no element tells of
        tab.watch.warn("resource_failed", f"The image {late.url} did not arrive in time.")
    await _fonts(tab)
    return end


async def _answers(tab: Tab, types: tuple[str, ...], since: float) -> list[Request]:
    """Waits a little for the requests made since then, and returns those that are still open."""
    patience = time.monotonic() + _REQUESTS_S
    while (pending := tab.watch.pending(types, since)) and time.monotonic() < patience:
        await asyncio.sleep(_POLL_S)
    return list(pending)


async def scrolls_inside(tab: Tab) -> bool:
    """Most of the viewport is an element with a scroll bar of its own."""
    return bool((await tab.call(_WAKE))["inner"])


async def _scroll_through(tab: Tab, height: float, bound: float) -> float | None:
    top = 0.0
    for _ in range(FEED_ROUNDS):
        began = time.monotonic()
        await tab.call(_SCROLL, 0, top, height)
        await _answers(tab, _CONTENT, began)
        await tab.call(_SCROLL, 0, height, height)
        top, height = height, await tab.call(_HEIGHT)
        if height <= top:
            return None
        if height > bound:
            break
    end = min(height, bound)
    tab.watch.warn("page_truncated", f"The page keeps growing as it is scrolled. It was followed for {end:.0f} px.")
    return end


async def _images(tab: Tab, everywhere: bool) -> None:
    if tab.until != "domcontentloaded":
        await tab.call(_IMAGES, everywhere)


async def _fonts(tab: Tab) -> None:
    began = time.monotonic()
    while await tab.call(_FONTS_LOADING):
        fonts = tab.watch.pending(("font",), tab.began)
        if time.monotonic() > max(fonts.values(), default=began) + FONT_S:
            for font in fonts:
                tab.watch.warn("resource_failed", f"The font {font.url} did not arrive, so another was used.")
            return
        await asyncio.sleep(_POLL_S)

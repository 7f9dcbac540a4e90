"""Gets a page fully drawn before it is captured."""

import asyncio
import contextlib
import time
from typing import Any

from playwright.async_api import Error as PlaywrightError
from playwright.async_api import Frame, Request

from apps.browser.page.network_monitor import RENDERED_TYPES
from apps.browser.page.scripts import ANIMATIONS, ELEMENTS, IS_BROKEN
from apps.browser.page.tab import FONT_S, MAX_REFRESH_S, Tab

MAX_SCROLL_ROUNDS = 10
"""How often a page may grow on being scrolled to its end."""
MAX_GROWTH_PIXELS = 30_000
"""How much it may grow in all."""
STALL_S = 5
"""Requests are given up when none of them has ended for this long."""

_MAX_RENDER_ROUNDS = 10
"""A stylesheet asks for an image, whose arrival starts an animation, whose end starts another."""
_FOLLOW_S = 8
"""For so long, a capture also waits for requests that began while it waited."""
_REQUESTS_S = 3
_POLL_S = 0.03
_CONTENT_TYPES = ("image", "xhr", "fetch", "document", "script", "stylesheet")
_RESOURCE_LABELS = {"document": "frame"}
# Observers hear of a position in a task that follows its frame. A frame out of sight is never asked to draw.
_RENDER = f"""async ({{everywhere, animations, images, assets, top}}) => {{
  {ELEMENTS}{ANIMATIONS}{IS_BROKEN}
  if (top && !matchMedia("(scripting: none)").matches)
    await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)));
  const all = elements(), pictures = all.filter(it => it.localName === "img");
  const inSight = image => {{
    const box = image.getBoundingClientRect();
    return box.bottom >= 0 && box.right >= 0 && box.top <= innerHeight && box.left <= innerWidth;
  }};
  const late = pictures.filter(it => images && !it.complete && it.checkVisibility() && (everywhere || inSight(it)));
  const woken = late.filter(it => it.loading === "lazy");
  for (const image of woken) image.loading = "eager";
  const finished = animations ? ending(all) : [];
  for (const it of finished) it.finish();
  // What fades in as it is scrolled into view would stay unseen in a whole page. It may also fade out on leaving.
  for (const it of animations && everywhere ? running(all).filter(it => it.timeline?.subject) : []) {{
    const last = it.effect.getKeyframes().findLast(frame => "opacity" in frame);
    if (!last || getComputedStyle(it.effect.target, it.effect.pseudoElement).opacity === "1") continue;
    if (last.computedOffset === 1 && last.opacity < 1) it.cancel();
    else it.timeline = document.timeline, it.effect.updateTiming({{iterations: 1}}), it.finish();
  }}
  document.documentElement?.getBoundingClientRect();  // backgrounds and fonts are asked for as the page is laid out
  const broken = pictures.filter(isBroken).map(it => it.currentSrc);
  await Promise.all(assets.map(async src => {{  // a background has no element that tells of it
    const image = Object.assign(new Image(), {{src}});
    await image.decode().catch(() => image.naturalWidth || broken.push(src));
  }}));
  const [, delay, next] = /^\\s*([\\d.]+)[\\s;,]+(?:url\\s*=)?[\\s'"]*([^\\s'"]+)/i
    .exec(document.querySelector("meta[http-equiv=refresh i]")?.content ?? "") ?? [];
  const leaves = next && innerWidth > 1 && URL.parse(next, document.baseURI)?.href !== location.href;
  return {{
    leavesInS: leaves ? Number(delay) : null,
    stirred: woken.length + finished.length > 0,
    broken: [...new Set(broken)].slice(0, 100).map(url => url.slice(0, url.startsWith("data:") ? 40 : 4000)),
  }};
}}"""
_LOAD_LAZY_CONTENT = f"""async () => {{
  {ELEMENTS}
  for (const it of elements()) {{
    if (it.loading === "lazy" && it.checkVisibility()) it.loading = "eager";
    if (getComputedStyle(it).contentVisibility === "auto")
      it.style?.setProperty("content-visibility", "visible", "important");
  }}
  const scripted = document.scripts.length + window.length > 0 && !matchMedia("(scripting: none)").matches;
  const wide = (document.scrollingElement ?? document.documentElement).scrollWidth > innerWidth;
  return {{scripted, wide, x: scrollX, y: scrollY, viewport: innerHeight}};
}}"""
_HEIGHT = "() => (document.scrollingElement ?? document.documentElement).scrollHeight"
# With no `left` it goes across as well. A right-to-left page scrolls to negative positions.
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


class RenderWaiter:
    """The waits of one capture."""

    def __init__(self, tab: Tab, animations: str, only: Frame | None = None) -> None:
        """With `only`, no frame is drawn but that one and those in it."""
        self._tab = tab
        self._only = only
        self._animations = animations == "disabled"
        self._images = tab.until != "domcontentloaded"
        self._began = time.monotonic()
        self._activity = tab.watch.activity

    def looks_rendered(self) -> bool:
        """Nothing was under way at the tab's last look, and no request has begun or ended since. Costs no call."""
        tab = self._tab
        if tab.drawing or (self._animations and tab.animating) or len(tab.page.frames) > 1:
            return False
        if tab.watch.has_unchecked_assets:
            return False
        return tab.watch.activity == self._activity and not tab.watch.get_rendered_requests(tab.page, tab.began)

    async def wait_for_viewport(self) -> None:
        await self._wait(everywhere=False)

    async def wait_for_page(self, tallest: float) -> float | None:
        """Brings out what loads only when scrolled to. Returns the height at which an endless page was left."""
        tab = self._tab
        await tab.wait_for_redirect()
        start = await tab.call(_LOAD_LAZY_CONTENT)
        await self._wait(everywhere=True)
        height, end = await tab.call(_HEIGHT), None
        if start["scripted"] and (start["wide"] or start["viewport"] < height) and height <= tallest:
            end = await _scroll_through(tab, height, min(height + MAX_GROWTH_PIXELS, tallest))
            await tab.call(_SCROLL, start["x"], start["y"], start["y"])
            await tab.call(_LOAD_LAZY_CONTENT)
            await self._wait(everywhere=True)
        return end

    async def _wait(self, everywhere: bool) -> None:
        tab, watch = self._tab, self._tab.watch
        await tab.wait_for_redirect()
        until = time.monotonic() + _FOLLOW_S
        for _ in range(_MAX_RENDER_ROUNDS):
            activity = watch.activity
            stirred = await self._render(everywhere)
            if time.monotonic() > until:
                break
            if not (await self._wait_for_requests() or stirred or watch.activity != activity):
                return
        self._give_up(*self._get_awaited_requests())

    async def _render(self, everywhere: bool) -> bool:
        """Ends animations and starts what is lazy, in every frame. Returns whether there was any of either."""
        tab = self._tab
        options = {"everywhere": everywhere, "animations": self._animations, "images": self._images, "assets": []}
        assets = tab.watch.pop_unchecked_assets() if tab.shows_bundle else []
        reports = [await tab.call(_RENDER, options | {"top": True, "assets": assets})]
        wanted = _list_frame_tree(self._only) if self._only else tab.page.frames[1:]
        frames = [frame for frame in wanted if frame.url]  # one without has no document to answer
        reports += await asyncio.gather(*(self._render_frame(frame, options) for frame in frames))
        for url in (url for report in reports if report for url in report["broken"]):
            tab.watch.warn_undecodable(url)
        return any(report and report["stirred"] for report in reports)

    async def _render_frame(self, frame: Frame, options: dict[str, Any]) -> Any:
        if frame in self._tab.unresponsive_frames:
            return None
        report = None
        try:
            async with asyncio.timeout(STALL_S):
                with contextlib.suppress(PlaywrightError):  # it has gone elsewhere, which is a request of its own
                    url, report = frame.url, await frame.evaluate(_RENDER, options)
        except TimeoutError:
            self._tab.unresponsive_frames.add(frame)
            self._tab.watch.warn("resource_failed", f"The frame {frame.url} does not respond.")
        if report and (delay := report["leavesInS"]) is not None and delay <= MAX_REFRESH_S:
            report["stirred"] |= await self._follow_refresh(frame, url, delay)
        return report

    async def _follow_refresh(self, frame: Frame, url: str, delay_s: float) -> bool:
        """Waits for a frame's meta refresh. Only for one, since advertisements go round for ever."""
        if frame in self._tab.followed_frames:
            return False
        self._tab.followed_frames.add(frame)
        until = time.monotonic() + delay_s + _REQUESTS_S
        while frame.url == url and not frame.is_detached() and time.monotonic() < until:
            await asyncio.sleep(_POLL_S)
        return True

    def _get_awaited_requests(self) -> dict[Request, float]:
        pending = self._tab.watch.get_rendered_requests(self._tab.page, self._tab.began)
        return {it: at for it, at in pending.items() if self._images or at >= self._began or it.resource_type == "font"}

    async def _wait_for_requests(self) -> bool:
        """Waits for the requests that are open now. Returns whether there were any."""
        left = asked = self._get_awaited_requests()
        heard = time.monotonic()
        while left:
            await asyncio.sleep(_POLL_S)
            now, still = time.monotonic(), self._tab.watch.pending(RENDERED_TYPES, 0)
            heard = heard if left.keys() <= still.keys() else now
            left = {it: at for it, at in left.items() if it in still}
            late = [
                it for it, at in left.items() if now > (at + FONT_S if it.resource_type == "font" else heard + STALL_S)
            ]
            self._give_up(*late)
            left = {it: at for it, at in left.items() if it not in late}
        return bool(asked)

    def _give_up(self, *requests: Request) -> None:
        for request in requests:
            kind = _RESOURCE_LABELS.get(request.resource_type, request.resource_type)
            so = ", so another was used" if kind == "font" else " in time"
            self._tab.watch.forget(request)
            self._tab.watch.warn("resource_failed", f"The {kind} {request.url} did not arrive{so}.")


def _list_frame_tree(frame: Frame) -> list[Frame]:
    return [frame, *(it for child in frame.child_frames for it in _list_frame_tree(child))]


async def _scroll_through(tab: Tab, height: float, bound: float) -> float | None:
    top = 0.0
    for _ in range(MAX_SCROLL_ROUNDS):
        began = time.monotonic()
        await tab.call(_SCROLL, None, top, height)
        patience = time.monotonic() + _REQUESTS_S
        while tab.watch.pending(_CONTENT_TYPES, began) and time.monotonic() < patience:
            await asyncio.sleep(_POLL_S)
        await tab.call(_SCROLL, 0, height, height)
        top, height = height, await tab.call(_HEIGHT)
        if height <= top:
            return None
        if height > bound:
            break
    end = min(height, bound)
    tab.watch.warn("page_truncated", f"The page keeps growing as it is scrolled. It was followed for {end:.0f} px.")
    return end

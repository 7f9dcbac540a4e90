"""Waits until a page is fully rendered, with its images, fonts and animations, before it is captured."""

import asyncio
import contextlib
import time
from typing import Any

from apps.browser.cdp.frame import Frame
from apps.browser.cdp.network import Request
from apps.browser.failures import BrowserError
from apps.browser.page.network_monitor import RENDERED_TYPES
from apps.browser.page.scripts import ANIMATIONS, ELEMENTS, GET_RENDER_STATE, IS_BROKEN
from apps.browser.page.tab import FONT_S, MAX_REFRESH_S, Tab
from apps.browser.settling.rules import Reading

STALL_S = 5
"""Stop waiting for requests when none of them has finished for this long."""

_MAX_RENDER_ROUNDS = 10
"""Several are needed: a stylesheet requests an image, which starts an animation, which starts another."""
_FOLLOW_S = 8
"""For this long, a capture also waits for requests that began while it was waiting."""
_REQUESTS_S = 3
_POLL_S = 0.03
# Two animation frames, since observers are notified in a task after the first. An iframe out of view gets no animation
# frames, so only the top document waits.
_RENDER = f"""async ({{everywhere, animations, images, assets, waits}}) => {{
  {ELEMENTS}{ANIMATIONS}{IS_BROKEN}
  if (waits && !matchMedia("(scripting: none)").matches)
    await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)));
  const all = elements(), pictures = all.filter(element => element.localName === "img");
  const inView = image => {{
    const box = image.getBoundingClientRect();
    return box.bottom >= 0 && box.right >= 0 && box.top <= innerHeight && box.left <= innerWidth;
  }};
  const late = pictures.filter(image => images && !image.complete && image.checkVisibility()
    && (everywhere || inView(image)));
  const lazy = late.filter(image => image.loading === "lazy");
  for (const image of lazy) image.loading = "eager";
  const finished = animations ? ending(all) : [];
  for (const animation of finished) animation.finish();
  // An element that fades in on scrolling would be invisible in a full-page capture. It may also fade out again.
  for (const animation of animations && everywhere ? running(all).filter(({{timeline}}) => timeline?.subject) : []) {{
    const last = animation.effect.getKeyframes().findLast(frame => "opacity" in frame);
    if (!last || getComputedStyle(animation.effect.target, animation.effect.pseudoElement).opacity === "1") continue;
    if (last.computedOffset === 1 && last.opacity < 1) animation.cancel();
    else animation.timeline = document.timeline, animation.effect.updateTiming({{iterations: 1}}), animation.finish();
  }}
  document.documentElement?.getBoundingClientRect();  // backgrounds and fonts are asked for as the page is laid out
  const broken = pictures.filter(isBroken).map(image => image.currentSrc);
  await Promise.all(assets.map(async src => {{  // a background image has no element to check
    const image = Object.assign(new Image(), {{src}});
    await image.decode().catch(() => image.naturalWidth || broken.push(src));
  }}));
  const [, delay, next] = /^\\s*([\\d.]+)[\\s;,]+(?:url\\s*=)?[\\s'"]*([^\\s'"]+)/i
    .exec(document.querySelector("meta[http-equiv=refresh i]")?.content ?? "") ?? [];
  const leaves = next && innerWidth > 1 && URL.parse(next, document.baseURI)?.href !== location.href;
  return {{
    leavesInS: leaves ? Number(delay) : null,
    changed: lazy.length + finished.length > 0,
    broken: [...new Set(broken)].slice(0, 100).map(url => url.slice(0, url.startsWith("data:") ? 40 : 4000)),
  }};
}}"""

_FINISH_ANIMATIONS = f"""() => {{
  {ELEMENTS}{ANIMATIONS}
  return document.getAnimations().length > 0 && ending(elements()).map(animation => animation.finish()).length > 0;
}}"""


class RenderWaiter:
    def __init__(self, tab: Tab, animations: str, only: Frame | None = None) -> None:
        """With `only`, wait for no other iframe than that one and its descendants."""
        self._tab = tab
        self._only = only
        self._animations = animations == "disabled"
        self._images = tab.until != "domcontentloaded"
        self._began = time.monotonic()
        self._activity = tab.monitor.activity
        self._settles = tab.until == "settled"
        self._first_reading: Reading | None = None

    async def looks_rendered(self) -> bool:
        """Return true if nothing is pending, and if the page has not changed since an earlier call."""
        tab, monitor = self._tab, self._tab.monitor
        if len(tab.page.frames) > 1 or monitor.has_unchecked_assets:
            return False
        if self._first_reading:
            if not self._settles:
                await tab.wait_for_redirect()
            if (reading := await tab.settling.read()).differs_from(self._first_reading):
                return False
        else:
            state, reading = await asyncio.gather(tab.call(GET_RENDER_STATE), tab.settling.read())
            self._first_reading = reading
            if state["rendering"] or (self._animations and state["animating"]):
                return False
        if monitor.activity != self._activity or monitor.get_rendered_requests(tab.page, tab.began):
            return False
        return not self._settles or await tab.settling.check(reading)

    async def wait_for_content(self) -> None:
        """Wait until the DOM is complete. A script may be waiting for an image to load or a transition to end."""
        for number in range(_MAX_RENDER_ROUNDS if self._settles else 0):
            await self._tab.settling.wait(after_frame=number > 0)
            has_waited = time.monotonic() < self._began + _FOLLOW_S and await self._wait_for_requests()
            if not (await self._tab.call(_FINISH_ANIMATIONS) or has_waited):
                return

    async def wait_for_viewport(self) -> None:
        await self._wait(everywhere=False)

    async def wait_for_page(self) -> None:
        """Wait for the whole page, including what lies outside the viewport."""
        await self._wait(everywhere=True)

    async def _wait(self, everywhere: bool) -> None:
        tab, monitor = self._tab, self._tab.monitor
        if not self._settles:
            await tab.wait_for_redirect()
        until = time.monotonic() + _FOLLOW_S
        for _ in range(_MAX_RENDER_ROUNDS):
            activity = monitor.activity
            changed = await self._render(everywhere)
            if time.monotonic() > until:
                break
            changed |= await self._wait_for_requests()
            if self._settles:
                began = time.monotonic()
                changed |= await tab.settling.wait()
                until += time.monotonic() - began  # it has its own bound
            if not (changed or monitor.activity != activity):
                return
        self._give_up(*self._get_awaited_requests())

    async def _render(self, everywhere: bool) -> bool:
        """Finish animations and load lazy images in every frame. Return true if there were any."""
        tab = self._tab
        options = {"everywhere": everywhere, "animations": self._animations, "images": self._images, "assets": []}
        assets = tab.monitor.pop_unchecked_assets() if tab.shows_bundle else []
        # Without scripts, only `content-visibility: auto` needs an animation frame, and `everywhere` overrides that.
        waits = not everywhere or await tab.has_scripts()
        results = [await tab.call(_RENDER, options | {"waits": waits, "assets": assets})]
        candidates = self._only.walk() if self._only else tab.page.frames[1:]
        frames = [frame for frame in candidates if frame.url]  # a frame without a URL has no document to respond
        results += await asyncio.gather(*(self._render_frame(frame, options) for frame in frames))
        for url in (url for result in results if result for url in result["broken"]):
            tab.monitor.warn_undecodable(url)
        return any(result and result["changed"] for result in results)

    async def _render_frame(self, frame: Frame, options: dict[str, Any]) -> Any:
        if frame in self._tab.unresponsive_frames:
            return None
        result = None
        try:
            async with asyncio.timeout(STALL_S):
                with contextlib.suppress(BrowserError):  # it has navigated, and that request is waited for
                    url, result = frame.url, await frame.call(_RENDER, options)
        except TimeoutError:
            self._tab.unresponsive_frames.add(frame)
            self._tab.monitor.warn("resource_failed", f"The frame {frame.url} does not respond.")
        if result and (delay := result["leavesInS"]) is not None and delay <= MAX_REFRESH_S:
            result["changed"] |= await self._follow_refresh(frame, url, delay)
        return result

    async def _follow_refresh(self, frame: Frame, url: str, delay_s: float) -> bool:
        """Wait for a frame's meta refresh. Only the first is followed, since advertisements refresh forever."""
        if frame in self._tab.followed_frames:
            return False
        self._tab.followed_frames.add(frame)
        until = time.monotonic() + delay_s + _REQUESTS_S
        while frame.url == url and not frame.is_detached and time.monotonic() < until:
            await asyncio.sleep(_POLL_S)
        return True

    def _get_awaited_requests(self) -> list[Request]:
        return [
            request
            for request in self._tab.monitor.get_rendered_requests(self._tab.page, self._tab.began)
            if self._images or request.began >= self._began or request.resource_type == "font"
        ]

    async def _wait_for_requests(self) -> bool:
        """Wait for the requests that are open now. Return true if there were any."""
        remaining = awaited = self._get_awaited_requests()
        progressed_at = time.monotonic()
        while remaining:
            await asyncio.sleep(_POLL_S)
            now, pending = time.monotonic(), set(self._tab.monitor.pending(RENDERED_TYPES, 0))
            progressed_at = progressed_at if pending.issuperset(remaining) else now
            remaining = [request for request in remaining if request in pending]
            for request in list(remaining):
                if now > (request.began + FONT_S if request.resource_type == "font" else progressed_at + STALL_S):
                    self._give_up(request)
                    remaining.remove(request)
        return bool(awaited)

    def _give_up(self, *requests: Request) -> None:
        for request in requests:
            label = "frame" if request.resource_type == "document" else request.resource_type
            ending = ", so another was used" if label == "font" else " in time"
            self._tab.monitor.forget(request)
            self._tab.monitor.warn("resource_failed", f"The {label} {request.url} did not arrive{ending}.")

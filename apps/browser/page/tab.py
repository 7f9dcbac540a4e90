"""One page of a job: tracks its navigations, and waits until it has loaded a document that can be captured."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, Self, TypeVar

from ada_url import URL
from playwright.async_api import CDPSession, Frame, Page
from playwright.async_api import Error as PlaywrightError

from apps.browser import failures
from apps.browser.page import idle_detection, interception, scripts
from apps.browser.page.asset_server import ORIGIN, missing_asset_failure
from apps.browser.page.isolated_world import IsolatedWorld
from apps.browser.page.network_monitor import NetworkMonitor
from apps.core.failures import Failure, JobFailed
from apps.jobspec.attempt import AttemptSpec, DeviceProfile
from apps.jobspec.base import LoadState

T = TypeVar("T")

REDIRECT_WAIT_MS = 70
"""A script that redirects this soon after the load event is followed."""
MAX_REFRESH_S = 5
"""A meta refresh to another page is followed if it waits no longer than this."""
FONT_S = 3.2
"""Chromium hides text for three seconds while its font loads, and then draws it in another."""

_POLL_S = 0.1
_START_S = 1
_MIN_IDLE_CHECK_S = 0.012
_LOAD_BLOCKING_TYPES = ("document", "script", "stylesheet", "image")
_STATES_BY_READY_STATE = {"complete": {"domcontentloaded", "load"}, "interactive": {"domcontentloaded"}}
_SAME_DOCUMENT = ("sameDocument", "historySameDocument")
_UNUSABLE = re.compile("Failed to decode downloaded font|Refused to (apply style|execute script) from")


class AttachedPage(NamedTuple):
    page: Page
    session: CDPSession
    frame_id: str


async def attach(page: Page) -> AttachedPage:
    """Open a CDP session on a blank page, which has no events to miss before it navigates."""
    session = await page.context.new_cdp_session(page)
    return AttachedPage(page, session, (await _enable_page_events(session))["frame"]["id"])


async def open_frame_session(frame: Frame) -> CDPSession | None:
    """Open a CDP session with an out-of-process iframe. Return None for one in its parent's process, which has none."""
    with contextlib.suppress(PlaywrightError):
        return await frame.page.context.new_cdp_session(frame)
    return None


async def _enable_page_events(session: CDPSession) -> Any:
    responses = await asyncio.gather(session.send("Page.getFrameTree"), session.send("Page.enable"))
    return responses[0]["frameTree"]


class Tab:
    def __init__(self, page: Page, session: CDPSession, spec: AttemptSpec, monitor: NetworkMonitor) -> None:
        self.page = page
        self.session = session
        self.monitor = monitor
        self.until: LoadState = spec.work.wait_until
        self.url = ""
        """The document's URL. For Chromium's error page, the URL that failed."""
        self.origins: set[str] = set()
        """The origins that may have sessionStorage in this tab."""
        self.began = 0.0
        """When the latest navigation began."""
        self.is_rendering = False
        """At the last check, a font or an image was still loading."""
        self.is_animating = False
        """At the last check, an animation was still running."""
        self.has_waited_for_redirect = True
        """The short period after the load event, in which a page often redirects or changes, is over."""
        self.unresponsive_frames: set[Frame] = set()
        self.followed_frames: set[Frame] = set()
        self.opened_windows = False
        self._work = spec.work
        self.frame_id = ""
        self._world = IsolatedWorld(session)
        self._is_error_page = False
        self._navigating = False
        self._expected_until = 0.0
        self._reached = {"domcontentloaded", "load"}
        self._loaded_at = 0.0
        self._is_small = False
        self._navigation_count = 0
        self._changed = asyncio.Event()
        self._listen()
        if spec.session is not None:
            # Use Playwright's event, since our CDP session gets none for a frame in another process.
            page.on("framenavigated", self._record_origin)
            for frame in page.frames:
                self._record_origin(frame)

    @classmethod
    async def from_blank(cls, blank: AttachedPage, spec: AttemptSpec, monitor: NetworkMonitor) -> Self:
        tab = cls(blank.page, blank.session, spec, monitor)
        tab.frame_id = blank.frame_id
        await tab._apply_options(spec)
        return tab

    @classmethod
    async def from_popup(cls, page: Page, spec: AttemptSpec, monitor: NetworkMonitor) -> Self:
        tab = cls(page, await page.context.new_cdp_session(page), spec, monitor)
        tree = await _enable_page_events(tab.session)
        tab.frame_id = tree["frame"]["id"]
        tab._on_committed(tree)
        with contextlib.suppress(PlaywrightError):  # it has navigated, and its events will report that
            state = (await tab.call(scripts.GET_PAGE_STATE, False))["state"]
            tab._reached |= _STATES_BY_READY_STATE.get(state, set())
        await tab._apply_options(spec)
        return tab

    async def _apply_options(self, spec: AttemptSpec) -> None:
        if spec.bundle or "resource_failed" in spec.work.fail_on:
            await self.session.send("Log.enable")
        await interception.add_headers(self.session, spec.work, self.monitor)
        if spec.work.media:
            await self.page.emulate_media(media=spec.work.media)

    async def goto(self, url: str, until: LoadState | None = None) -> None:
        self.until = until or ("load" if self.monitor.is_logging_in else self._work.wait_until)
        response = await self.session.send("Page.navigate", {"url": url})
        if response.get("isDownload"):
            raise _not_a_page(url)
        if response.get("errorText") == "net::ERR_ABORTED":
            raise failures.job_failed("no_content", f"{url} gave no page to show, as with status 204.")

    async def settle(self) -> None:
        """Wait until the page has loaded and is not about to navigate. Raise if it is an error page."""
        await self.retry_on_navigation(lambda: asyncio.sleep(0))

    async def retry_on_navigation(self, action: Callable[[], Awaitable[T]]) -> T:
        """Run a read-only action on the loaded page, and run it again if the page navigated meanwhile."""
        while True:
            await self.wait_for_load()
            navigation_count = self._navigation_count
            attempt = asyncio.ensure_future(self._attempt(action))
            attempt.add_done_callback(lambda _: self._changed.set())
            try:
                # A call to a document that is being replaced may never return.
                while not attempt.done() and self._navigation_count == navigation_count:
                    await self._wait_for_event()
                has_failed = attempt.done() and isinstance(attempt.exception(), PlaywrightError)
                if has_failed and self._navigation_count == navigation_count:
                    await self._wait_for_event(_START_S)  # the navigation or close event may arrive after the error
                if self._navigation_count == navigation_count:
                    return attempt.result()
            finally:
                if not attempt.cancel() and not attempt.cancelled():
                    attempt.exception()

    async def emulate_device(self, device: DeviceProfile, has_touch: bool = False, **metrics: Any) -> None:
        """Change the page's device. Playwright can change only the viewport's size once a context is open."""
        await self.page.set_viewport_size({"width": device.width, "height": device.height})
        await self.set_device_metrics(device, **metrics)
        await self.session.send("Emulation.setTouchEmulationEnabled", {"enabled": has_touch})

    async def set_device_metrics(self, device: DeviceProfile, **metrics: Any) -> None:
        size = {"width": device.width, "height": device.height, "deviceScaleFactor": device.scale, "mobile": False}
        screen = {"screenWidth": device.width, "screenHeight": device.height}
        await self.session.send("Emulation.setDeviceMetricsOverride", size | screen | metrics)

    async def call(self, function: str, *arguments: Any) -> Any:
        return await self._world.call(self.frame_id, function, *arguments)

    @contextlib.asynccontextmanager
    async def restore_afterwards(self, restore: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
        """Call `restore` when the block ends. After an error it is not awaited, since the page may be unresponsive."""
        try:
            yield
        except BaseException:
            self.monitor.spawn(restore())
            raise
        await restore()

    def failure(self, status: int = 0) -> Failure | None:
        """Return the failure of the current document, if it is an HTTP or a network error."""
        status = status or self.monitor.get_status(self.url)
        error = self.monitor.get_error(self.url)
        if status >= 400:
            is_accepted = status in self._work.accept_status and not self.monitor.is_logging_in
            return None if is_accepted else failures.http_error(self.url, status)
        return self.monitor.get_load_failure(self.url, error or "ERR_FAILED") if error or self._is_error_page else None

    def describe_delay(self) -> str | None:
        """Describe what keeps the page from loading, or return None if it has loaded."""
        if self._loaded:
            return None
        if self._navigating or not self.url:
            return "The site had not answered."
        urls = [request.url for request in self.monitor.pending(_LOAD_BLOCKING_TYPES, self.began)]
        return f"The page was still loading {', '.join(urls[:3])}." if urls else "The page was still loading."

    async def _attempt(self, action: Callable[[], Awaitable[T]]) -> T:
        if self.until == "networkidle":
            await self.page.wait_for_load_state("networkidle")
        state = await self.call(scripts.GET_PAGE_STATE, not self.has_waited_for_redirect)
        self._record_render_state(state)
        self._is_small = state["type"] == "text/html" and 0 < state.get("bytes", 0) <= idle_detection.MAX_DOCUMENT_BYTES
        failure = _not_a_page(self.url).failure if state["type"] == "application/pdf" else self.failure(state["status"])
        if failure:
            await self.wait_for_redirect()
            raise JobFailed(failure)
        # Wait for a late redirect after the action, when most of that time has already passed.
        value = await action()
        await self.wait_for_redirect()
        if state["cut"] and state["type"] == "text/html" and self.url.startswith("http"):
            self.monitor.warn("page_truncated", f"{self.url} stopped itself before all of its HTML had been read.")
        return value

    async def wait_for_redirect(self) -> None:
        if not self.has_waited_for_redirect:
            navigation_count = self._navigation_count
            state = await self._get_state_if_idle() or await self.call(scripts.WAIT_AFTER_LOAD, REDIRECT_WAIT_MS)
            self.has_waited_for_redirect = self._navigation_count == navigation_count
            self._record_render_state(state)

    async def _get_state_if_idle(self) -> Any:
        """Return the render state if no script can run again. Skip the check if the wait is nearly over anyway."""
        sources, left_s = self.monitor.sources, self._loaded_at + REDIRECT_WAIT_MS / 1000 - time.monotonic()
        if left_s < _MIN_IDLE_CHECK_S or not (self._is_small and sources.are_readable):
            return None
        state, is_harmless = await asyncio.gather(
            self.call(idle_detection.GET_STATE_IF_IDLE), sources.have_no_callbacks(left_s)
        )
        is_complete = sources.are_readable and not self.monitor.pending(("script",), self.began)
        return state if is_harmless and is_complete else None

    def _record_render_state(self, state: dict[str, Any]) -> None:
        self.is_rendering, self.is_animating = state.get("rendering", True), state.get("animating", True)

    @property
    def shows_bundle(self) -> bool:
        return self.url.startswith(ORIGIN)

    @property
    def _loaded(self) -> bool:
        load_state = "load" if self.until == "networkidle" else self.until
        return load_state in self._reached and not self._navigating and time.monotonic() >= self._expected_until

    async def wait_for_load(self) -> None:
        while not self._loaded or self.page.is_closed():
            if self.page.is_closed():
                raise JobFailed(failures.PAGE_CLOSED)
            if "domcontentloaded" in self._reached and self._only_stalled_fonts_remain():
                self._reached.add("load")
            else:
                await self._wait_for_event()

    def _only_stalled_fonts_remain(self) -> bool:
        """Return true if only stalled fonts delay the load event, which they do for as long as their server hangs."""
        fonts = self.monitor.pending(("font",), self.began)
        stalled = bool(fonts) and time.monotonic() - max(fonts.values()) > FONT_S
        return stalled and "load" not in self._reached and not self.monitor.pending(_LOAD_BLOCKING_TYPES, self.began)

    async def _wait_for_event(self, within_s: float = _POLL_S) -> None:
        self._changed.clear()
        timer = asyncio.get_running_loop().call_later(within_s, self._changed.set)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()

    def _listen(self) -> None:
        for name, listener in {
            "Page.frameScheduledNavigation": self._on_scheduled,
            "Page.frameRequestedNavigation": self._on_requested,
            "Page.frameStartedNavigating": self._on_started,
            "Page.frameNavigated": self._on_committed,
            "Page.navigatedWithinDocument": self._on_moved_within,
            "Page.frameStoppedLoading": self._on_stopped,
            "Page.domContentEventFired": lambda _: self._record_load_state("domcontentloaded"),
            "Page.loadEventFired": self._on_loaded,
            "Page.windowOpen": self._on_window,
            "Page.javascriptDialogOpening": self._on_dialog,
            "Log.entryAdded": self._on_logged,
        }.items():
            self.session.on(name, listener)
        self.page.on("close", lambda _: self._record_navigation())

    def _record_load_state(self, *states: str) -> None:
        self._reached.update(states)
        self._changed.set()

    def _expect_navigation(self, within_s: float) -> None:
        """Expect a navigation for a limited time. A requested one may never start, as with a mailto: link."""
        self._expected_until = time.monotonic() + within_s
        self._record_navigation()

    def _record_navigation(self) -> None:
        self._navigation_count += 1
        self._changed.set()

    def _on_scheduled(self, event: dict[str, Any]) -> None:
        is_refresh = event["frameId"] == self.frame_id and event["reason"].endswith("Refresh")
        if is_refresh and event["delay"] <= MAX_REFRESH_S and event["url"].partition("#")[0] != self.url:
            self._expect_navigation(event["delay"] + _START_S)

    def _on_requested(self, event: dict[str, Any]) -> None:
        if event["frameId"] == self.frame_id and event["disposition"] == "currentTab":
            self._expect_navigation(_START_S)

    def _on_started(self, event: dict[str, Any]) -> None:
        if event["frameId"] == self.frame_id and event["navigationType"] not in _SAME_DOCUMENT:
            self._navigating, self._expected_until, self.began = True, 0, time.monotonic()
            self._record_navigation()

    def _on_committed(self, event: dict[str, Any]) -> None:
        frame = event["frame"]
        if frame["id"] == self.frame_id:
            self.url = frame.get("unreachableUrl") or frame["url"]
            self._is_error_page = "unreachableUrl" in frame
            self._navigating, self._expected_until, self._reached = False, 0, set()
            self.has_waited_for_redirect, self._loaded_at = False, 0
            self._world.forget()
            self._record_navigation()

    def _record_origin(self, frame: Frame) -> None:
        if frame.url.startswith("http"):
            with contextlib.suppress(ValueError):
                self.origins.add(URL(frame.url).origin)

    def _on_loaded(self, _: dict[str, Any]) -> None:
        self._loaded_at = time.monotonic()
        self._record_load_state("load")

    def _on_moved_within(self, event: dict[str, Any]) -> None:
        if event["frameId"] == self.frame_id and event["navigationType"] == "fragment":
            self._expected_until = 0
            self._changed.set()

    def _on_stopped(self, event: dict[str, Any]) -> None:
        """Mark the page as loaded. This also ends a navigation without a document, and a load that the page stopped."""
        if event["frameId"] == self.frame_id:
            self._navigating = False
            self._record_load_state("domcontentloaded", "load")

    def _on_window(self, _: dict[str, Any]) -> None:
        self.opened_windows = True

    def _on_dialog(self, event: dict[str, Any]) -> None:
        if event["type"] != "beforeunload":
            self.monitor.warn("dialog", f"The page's {event['type']} was {self._work.dialogs}ed: {event['message']}")

    def _on_logged(self, event: dict[str, Any]) -> None:
        """Handle a refused file: URL or an unusable resource, which Chromium reports only in its log."""
        text = event["entry"]["text"]
        _, refused, url = text.partition("Not allowed to load local resource: ")
        if refused and self.shows_bundle:
            self.monitor.abort(missing_asset_failure(url))
        elif refused or _UNUSABLE.match(text):
            self.monitor.warn("resource_failed", text)


def _not_a_page(url: str) -> JobFailed:
    message = f"{url} is a file, not a page. A `download` step with this `url` keeps it as an artifact."
    return failures.job_failed("not_a_page", message)

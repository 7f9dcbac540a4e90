"""One page of a job, and whether it has come to rest on a document that is worth capturing."""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Self, TypeVar

from ada_url import URL
from playwright.async_api import CDPSession, Frame, Page
from playwright.async_api import Error as PlaywrightError

from apps.browser import failures
from apps.browser.page import idle_detection, interception, scripts
from apps.browser.page.asset_server import ORIGIN
from apps.browser.page.isolated_world import IsolatedWorld
from apps.browser.page.network_monitor import NetworkMonitor
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.jobspec.attempt import AttemptSpec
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
    """For a blank page, of which there is nothing to hear until it is sent somewhere."""
    session = await page.context.new_cdp_session(page)
    return AttachedPage(page, session, (await _enable_page_events(session))["frame"]["id"])


async def _enable_page_events(session: CDPSession) -> Any:
    answers = await asyncio.gather(session.send("Page.getFrameTree"), session.send("Page.enable"))
    return answers[0]["frameTree"]


class Tab:
    def __init__(self, page: Page, session: CDPSession, order: AttemptSpec, watch: NetworkMonitor) -> None:
        self.page = page
        self.session = session
        self.watch = watch
        self.until: LoadState = order.work.wait_until
        self.url = ""
        """The document's address; for Chromium's error page, the address that failed."""
        self.origins: set[str] = set()
        """Those that may have sessionStorage in this tab."""
        self.began = 0.0
        """When the latest navigation began."""
        self.drawing = False
        """At the last look, a font or an image was still to come."""
        self.animating = False
        """At the last look, an animation had yet to end."""
        self.calm = True
        """The moments after the load event, in which a page often changes, are over."""
        self.unresponsive_frames: set[Frame] = set()
        self.followed_frames: set[Frame] = set()
        self.opened_windows = False
        self._work = order.work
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
        if order.session is not None:
            # Playwright's event, since our session hears nothing of a frame in another process.
            page.on("framenavigated", self._record_origin)
            for frame in page.frames:
                self._record_origin(frame)

    @classmethod
    async def from_blank(cls, blank: AttachedPage, order: AttemptSpec, watch: NetworkMonitor) -> Self:
        tab = cls(blank.page, blank.session, order, watch)
        tab.frame_id = blank.frame_id
        await tab._apply_options(order)
        return tab

    @classmethod
    async def from_popup(cls, page: Page, order: AttemptSpec, watch: NetworkMonitor) -> Self:
        tab = cls(page, await page.context.new_cdp_session(page), order, watch)
        tree = await _enable_page_events(tab.session)
        tab.frame_id = tree["frame"]["id"]
        tab._on_committed(tree)
        with contextlib.suppress(PlaywrightError):  # it has moved on, and its events will say so
            state = (await tab.call(scripts.GET_PAGE_STATE, False))["state"]
            tab._reached |= _STATES_BY_READY_STATE.get(state, set())
        await tab._apply_options(order)
        return tab

    async def _apply_options(self, order: AttemptSpec) -> None:
        if order.bundle or "resource_failed" in order.work.fail_on:
            await self.session.send("Log.enable")
        await interception.add_headers(self.session, order.work, self.watch)
        if order.work.media:
            await self.page.emulate_media(media=order.work.media)

    async def goto(self, url: str, until: LoadState | None = None) -> None:
        self.until = until or ("load" if self.watch.is_logging_in else self._work.wait_until)
        answer = await self.session.send("Page.navigate", {"url": url})
        if answer.get("isDownload"):
            raise _not_a_page(url)
        if answer.get("errorText") == "net::ERR_ABORTED":
            raise failures.job_failed("no_content", f"{url} gave no page to show, as with status 204.")

    async def settle(self) -> None:
        """Returns once the page has loaded and is going nowhere. Raises if it is an error page."""
        await self.retry_on_navigation(lambda: asyncio.sleep(0))

    async def retry_on_navigation(self, action: Callable[[], Awaitable[T]]) -> T:
        """Does something that changes nothing, and again if the page went elsewhere meanwhile."""
        while True:
            await self.wait_for_load()
            moves = self._navigation_count
            attempt = asyncio.ensure_future(self._attempt(action))
            attempt.add_done_callback(lambda _: self._changed.set())
            try:
                # A call to a document that is on its way out may never be answered.
                while not attempt.done() and self._navigation_count == moves:
                    await self._wait_for_event()
                if (
                    attempt.done()
                    and isinstance(attempt.exception(), PlaywrightError)
                    and self._navigation_count == moves
                ):
                    await self._wait_for_event(_START_S)  # the news of a navigation or a close may be behind its error
                if self._navigation_count == moves:
                    return attempt.result()
            finally:
                if not attempt.cancel() and not attempt.cancelled():
                    attempt.exception()

    async def call(self, function: str, *arguments: Any) -> Any:
        return await self._world.call(self.frame_id, function, *arguments)

    def failure(self, status: int = 0) -> Failure | None:
        """What is wrong with the document that the page shows."""
        status = status or self.watch.get_status(self.url)
        error = self.watch.get_error(self.url)
        if status >= 400:
            is_accepted = status in self._work.accept_status and not self.watch.is_logging_in
            return None if is_accepted else failures.http_error(self.url, status)
        return self.watch.get_load_failure(self.url, error or "ERR_FAILED") if error or self._is_error_page else None

    def describe_delay(self) -> str | None:
        """What keeps the page from having loaded."""
        if self._loaded:
            return None
        if self._navigating or not self.url:
            return "The site had not answered."
        waited_for = [request.url for request in self.watch.pending(_LOAD_BLOCKING_TYPES, self.began)]
        return (
            f"The page was still loading {', '.join(waited_for[:3])}." if waited_for else "The page was still loading."
        )

    async def _attempt(self, action: Callable[[], Awaitable[T]]) -> T:
        if self.until == "networkidle":
            await self.page.wait_for_load_state("networkidle")
        look = await self.call(scripts.GET_PAGE_STATE, not self.calm)
        self._record_render_state(look)
        self._is_small = look["type"] == "text/html" and 0 < look.get("bytes", 0) <= idle_detection.MAX_DOCUMENT_BYTES
        failure = _not_a_page(self.url).failure if look["type"] == "application/pdf" else self.failure(look["status"])
        if failure:
            await self.wait_for_redirect()
            raise JobFailed(failure)
        # The wait for a late redirect comes after the action, by when most of it has passed.
        value = await action()
        await self.wait_for_redirect()
        if look["cut"] and look["type"] == "text/html" and self.url.startswith("http"):
            self.watch.warn("page_truncated", f"{self.url} stopped itself before all of its HTML had been read.")
        return value

    async def wait_for_redirect(self) -> None:
        if not self.calm:
            moves = self._navigation_count
            look = await self._get_state_if_idle() or await self.call(scripts.WAIT_AFTER_LOAD, REDIRECT_WAIT_MS)
            self.calm = self._navigation_count == moves
            self._record_render_state(look)

    async def _get_state_if_idle(self) -> Any:
        """Not asked when the wait is nearly over anyway, as on a busy host."""
        sources, left_s = self.watch.sources, self._loaded_at + REDIRECT_WAIT_MS / 1000 - time.monotonic()
        if left_s < _MIN_IDLE_CHECK_S or not (self._is_small and sources.are_readable):
            return None
        look, is_harmless = await asyncio.gather(
            self.call(idle_detection.GET_STATE_IF_IDLE), sources.have_no_callbacks(left_s)
        )
        is_whole = sources.are_readable and not self.watch.pending(("script",), self.began)
        return look if is_harmless and is_whole else None

    def _record_render_state(self, look: dict[str, Any]) -> None:
        self.drawing, self.animating = look.get("drawing", True), look.get("animating", True)

    @property
    def shows_bundle(self) -> bool:
        return self.url.startswith(ORIGIN)

    @property
    def _loaded(self) -> bool:
        wanted = "load" if self.until == "networkidle" else self.until
        return wanted in self._reached and not self._navigating and time.monotonic() >= self._expected_until

    async def wait_for_load(self) -> None:
        while not self._loaded or self.page.is_closed():
            if self.page.is_closed():
                raise JobFailed(failures.PAGE_CLOSED)
            if "domcontentloaded" in self._reached and self._only_stalled_fonts_remain():
                self._reached.add("load")
            else:
                await self._wait_for_event()

    def _only_stalled_fonts_remain(self) -> bool:
        """A font holds the load event back for as long as its server is silent."""
        fonts = self.watch.pending(("font",), self.began)
        stalled = bool(fonts) and time.monotonic() - max(fonts.values()) > FONT_S
        return stalled and "load" not in self._reached and not self.watch.pending(_LOAD_BLOCKING_TYPES, self.began)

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
        """A navigation that the page asks for may never start, as with a mailto: link."""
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
            self.calm, self._loaded_at = False, 0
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
        """Also ends a navigation that led to no document, and a load that the page stopped itself."""
        if event["frameId"] == self.frame_id:
            self._navigating = False
            self._record_load_state("domcontentloaded", "load")

    def _on_window(self, _: dict[str, Any]) -> None:
        self.opened_windows = True

    def _on_dialog(self, event: dict[str, Any]) -> None:
        if event["type"] != "beforeunload":
            self.watch.warn("dialog", f"The page's {event['type']} was {self._work.dialogs}ed: {event['message']}")

    def _on_logged(self, event: dict[str, Any]) -> None:
        """Chromium tells only here of a file: URL that it refused, and of a file that arrived but was of no use."""
        text = event["entry"]["text"]
        _, refused, url = text.partition("Not allowed to load local resource: ")
        if refused and self.shows_bundle:
            self.watch.abort_for_local_file(url)
        elif refused or _UNUSABLE.match(text):
            self.watch.warn("resource_failed", text)


def _not_a_page(url: str) -> JobFailed:
    message = f"{url} is a file, not a page. A `download` step with this `url` keeps it as an artifact."
    return JobFailed(Failure(ErrorKind.APPLICATION, "not_a_page", message))

"""One page of a job: tracks its navigations, and waits until it has loaded a document that can be captured."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import Any, Literal, TypeVar

from apps.browser import failures
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.frame import Frame
from apps.browser.cdp.network import ABORTED
from apps.browser.cdp.page import Page
from apps.browser.page import scripts
from apps.browser.page.asset_server import ORIGIN
from apps.browser.page.http_auth.authenticator import Authenticator
from apps.browser.page.network_monitor import NetworkMonitor
from apps.browser.page.page_monitor import PageMonitor
from apps.browser.settling.page_activity import read_activity
from apps.browser.settling.waiter import SettleWaiter
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.egress.tls.failures import explain_nginx_error
from apps.jobspec.base import LoadState
from apps.jobspec.work import Work

T = TypeVar("T")

REDIRECT_WAIT_MS = 70
"""A script that redirects this soon after the load event is followed."""
MAX_REFRESH_S = 5
"""A meta refresh to another page is followed if it waits no longer than this."""
FONT_S = 3.2
"""Chromium hides text for three seconds while its font loads, and then draws it in another."""

_POLL_S = 0.1
_NETWORK_IDLE_POLL_S = 0.02
_START_S = 1
_LOAD_BLOCKING_TYPES = ("document", "script", "stylesheet", "image")
_SAME_DOCUMENT = ("sameDocument", "historySameDocument")


class Tab:
    def __init__(
        self,
        page: Page,
        context: BrowserContext,
        work: Work,
        monitor: NetworkMonitor,
        page_monitor: PageMonitor,
        authenticator: Authenticator,
    ) -> None:
        self.page = page
        self.session = page.session
        self.context = context
        self.monitor = monitor
        self.page_monitor = page_monitor
        self.authenticator = authenticator
        self.until: LoadState = work.wait_until
        self.url = ""
        """The document's URL. For Chromium's error page, the URL that failed."""
        self.began = 0.0
        """When the latest navigation began."""
        self.unresponsive_frames: set[Frame] = set()
        self.followed_frames: set[Frame] = set()
        self.settling = SettleWaiter(page, context, self.unresponsive_frames, monitor.warn)
        self._work = work
        self._has_waited_for_redirect = True
        self._is_error_page = False
        self._navigating = False
        self._expected_until = 0.0
        self._reached = {"domcontentloaded", "load"}
        self._navigation_count = self._commit_count = 0
        self._changed = asyncio.Event()
        self._listen()

    async def goto(self, url: str, until: LoadState | None = None) -> None:
        self.until = until or ("load" if self.monitor.is_logging_in else self._work.wait_until)
        url = await self.authenticator.take_credentials(url)
        commit_count = self._commit_count
        response = await self.session.send("Page.navigate", {"url": url})
        if response.get("isDownload"):
            raise _not_a_page(url)
        if response.get("errorText") == ABORTED:
            raise failures.job_failed("no_content", f"{url} gave no page to show, as with status 204.")
        # The previous document may have stopped loading meanwhile, which must not count as the end of this navigation.
        self._navigating |= "loaderId" in response and self._commit_count == commit_count

    async def wait_for_document(self) -> None:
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
                has_failed = attempt.done() and not isinstance(attempt.exception(), JobFailed | None)
                if has_failed and self._navigation_count == navigation_count:
                    await self._wait_for_event(_START_S)  # the navigation or close event may arrive after the error
                if self._navigation_count == navigation_count:
                    return attempt.result()
            finally:
                if not attempt.cancel() and not attempt.cancelled():
                    attempt.exception()

    async def call(self, function: str, *arguments: Any) -> Any:
        """Call a function in the main frame's isolated world."""
        return await self.page.main_frame.call(function, *arguments)

    async def has_scripts(self) -> bool:
        """Return true if a script may react to scrolling or to a new layout. Its element may have been removed."""
        has_elements, activity = await asyncio.gather(
            self.call(scripts.HAS_SCRIPT_ELEMENTS), read_activity(self.page.main_frame)
        )
        return bool(has_elements or activity.has_observer or activity.events)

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
        if self._loaded and self.until == "networkidle" and "networkidle" not in self._reached:
            awaited = ", ".join(self.monitor.idleness.list_open_urls(self.page)[:3]) or "a pause between requests"
            return f"The network was never idle. It was waiting for {awaited}."
        if self._loaded:
            return None
        if self._navigating or not self.url:
            return "The site had not answered."
        urls = [request.url for request in self.monitor.pending(_LOAD_BLOCKING_TYPES, self.began)]
        return f"The page was still loading {', '.join(urls[:3])}." if urls else "The page was still loading."

    async def _attempt(self, action: Callable[[], Awaitable[T]]) -> T:
        if self.until == "networkidle" and "networkidle" not in self._reached:
            await self._wait_for_network_idle()
        state = await self.call(scripts.GET_PAGE_STATE)
        failure = _not_a_page(self.url).failure if state["type"] == "application/pdf" else self.failure(state["status"])
        if failure:
            await self.wait_for_redirect()
            raise JobFailed(await self._add_certificate_details(failure))
        # Wait for a late redirect after the action, when most of that time has already passed.
        value = await action()
        await self.wait_for_redirect()
        if state["cut"] and state["type"] == "text/html" and self.url.startswith("http"):
            self.monitor.warn("page_truncated", f"{self.url} stopped itself before all of its HTML had been read.")
        return value

    async def _add_certificate_details(self, failure: Failure) -> Failure:
        if failure.kind is ErrorKind.NETWORK:
            await self.monitor.wait_for_certificates()
            return self.failure() or failure
        if failure.status == HTTPStatus.BAD_REQUEST and self.url.startswith("https:"):
            return explain_nginx_error(failure, str(await self.call("() => document.title")))
        return failure

    async def _wait_for_network_idle(self) -> None:
        while not self.monitor.idleness.is_idle(self.page):
            await asyncio.sleep(_NETWORK_IDLE_POLL_S)
        self._reached.add("networkidle")

    async def wait_for_redirect(self) -> None:
        """Wait out the short period after the load event in which a page often redirects, if a script may run in it."""
        if not (self._has_waited_for_redirect or self.settling.has_settled):
            navigation_count = self._navigation_count
            if await self._may_redirect():
                await self.call(scripts.WAIT_AFTER_LOAD, REDIRECT_WAIT_MS)
            self._has_waited_for_redirect = self._navigation_count == navigation_count

    async def _may_redirect(self) -> bool:
        if len(self.context.targets) > 1 or self.page.main_frame.children:  # another window, a worker or a frame
            return True
        reading = await self.settling.read()
        return bool(reading.unfinished or reading.network.streams) or reading.page.may_run_within(REDIRECT_WAIT_MS)

    @property
    def load_state(self) -> Literal["domcontentloaded", "load", "networkidle"]:
        """Return what a navigation waits for. A page is waited for to settle only when something is read from it."""
        return "load" if self.until == "settled" else self.until

    @property
    def shows_bundle(self) -> bool:
        return self.url.startswith(ORIGIN)

    @property
    def _loaded(self) -> bool:
        load_state = "domcontentloaded" if self.until == "domcontentloaded" else "load"
        return load_state in self._reached and not self._navigating and time.monotonic() >= self._expected_until

    async def wait_for_load(self) -> None:
        while not self._loaded or self.page.is_closed:
            if self.page.is_closed:
                raise JobFailed(failures.PAGE_CLOSED)
            if "domcontentloaded" in self._reached and self._only_stalled_fonts_remain():
                self._reached.add("load")
            else:
                await self._wait_for_event()

    def _only_stalled_fonts_remain(self) -> bool:
        """Return true if only stalled fonts delay the load event, which they do for as long as their server hangs."""
        fonts = self.monitor.pending(("font",), self.began)
        stalled = bool(fonts) and time.monotonic() - fonts[-1].began > FONT_S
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
            "Page.loadEventFired": lambda _: self._record_load_state("load"),
        }.items():
            self.session.on(name, listener)
        self.session.on("close", self._record_navigation)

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
        is_refresh = event["frameId"] == self.page.id and event["reason"].endswith("Refresh")
        if is_refresh and event["delay"] <= MAX_REFRESH_S and event["url"].partition("#")[0] != self.url:
            self._expect_navigation(event["delay"] + _START_S)

    def _on_requested(self, event: dict[str, Any]) -> None:
        if event["frameId"] == self.page.id and event["disposition"] == "currentTab":
            self._expect_navigation(_START_S)

    def _on_started(self, event: dict[str, Any]) -> None:
        if event["frameId"] == self.page.id and event["navigationType"] not in _SAME_DOCUMENT:
            self._navigating, self._expected_until, self.began = True, 0, time.monotonic()
            self._record_navigation()

    def _on_committed(self, event: dict[str, Any]) -> None:
        frame = event["frame"]
        if frame["id"] == self.page.id:
            self.url = frame.get("unreachableUrl") or frame["url"]
            self._is_error_page = "unreachableUrl" in frame
            self._navigating, self._expected_until, self._reached = False, 0, set()
            self._has_waited_for_redirect = False
            self._commit_count += 1
            self._record_navigation()

    def _on_moved_within(self, event: dict[str, Any]) -> None:
        if event["frameId"] == self.page.id and event["navigationType"] == "fragment":
            self._expected_until = 0
            self._changed.set()

    def _on_stopped(self, event: dict[str, Any]) -> None:
        """Mark the page as loaded. This also ends a navigation without a document, and a load that the page stopped."""
        if event["frameId"] == self.page.id:
            self._navigating = False
            self._record_load_state("domcontentloaded", "load")


def _not_a_page(url: str) -> JobFailed:
    message = f"{url} is a file, not a page. A `download` step with this `url` keeps it as an artifact."
    return failures.job_failed("not_a_page", message)

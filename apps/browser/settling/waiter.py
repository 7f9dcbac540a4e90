"""Reads a page again and again until the rules say that it has settled, or its time is up."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.frame import Frame
from apps.browser.cdp.page import Page
from apps.browser.cdp.target import Target
from apps.browser.failures import BrowserError
from apps.browser.settling.data_requests import DataRequests
from apps.browser.settling.page_activity import FORGET_TASKS, PageActivity, read_activity
from apps.browser.settling.placeholders import find_placeholder
from apps.browser.settling.rules import ONE_MORE_FRAME, SETTLED, Reading, SettlingRules, Verdict

MAX_WAIT_S = 10
"""For one capture, through all the documents that it follows."""
SHARE_OF_TIME_LEFT = 0.6
"""Of the time until the job or the step times out. The rest is for taking the capture."""

_REQUEST_POLL_S = 0.01
_READING_INTERVAL_S = 0.02
_MAX_SLEEP_S = 0.25
_RESPONSE_S = 0.1
_NAMED_IN_WARNING = 3
_TIMER_AFTER_OWN_WAIT_MS = 500


@dataclass(frozen=True)
class CaptureOptions:
    deadline: float
    """When the job or the step times out, on the monotonic clock."""
    waits_for_animations: bool = True
    may_skip_time: bool = False
    """No step follows. A later one could notice that the page's clocks are ahead of its events."""
    follows_own_wait: bool = False
    """A step has just waited for an element. That may be a notice which a timer will remove."""


class SettleWaiter:
    def __init__(
        self, page: Page, context: BrowserContext, ignored_frames: Collection[Frame], warn: Callable[[str, str], None]
    ) -> None:
        self._requests = DataRequests(context, page)
        self._page = page
        self._context = context
        self._ignored_frames = ignored_frames
        self._ignored: set[Frame | Target] = set()
        """The frames and workers that did not respond in time."""
        self._warn = warn
        self._calls: dict[Frame | Target, asyncio.Task[PageActivity | None]] = {}
        self._latest: dict[Frame | Target, PageActivity] = {}
        self._options = CaptureOptions(0)
        self._rules = SettlingRules()
        self._loader_id = ""
        self._visited_urls: list[str] = []
        self._waited_s = self._bound_s = self._read_at = 0.0
        self._has_given_up = False
        self._verdict = ONE_MORE_FRAME

    @property
    def has_settled(self) -> bool:
        return self._verdict is SETTLED and self._loader_id == self._page.main_frame.loader_id

    def begin_capture(self, options: CaptureOptions) -> None:
        """Start afresh. One capture may wait several times, and all of its waits share one bound."""
        self._options, self._loader_id, self._visited_urls, self._waited_s = options, "", [], 0
        self._has_given_up = False
        self._bound_s = min(MAX_WAIT_S, (options.deadline - time.monotonic()) * SHARE_OF_TIME_LEFT)

    async def read(self, query: int = 0, after_frame: bool = False) -> Reading:
        """Read the page with its frames and workers."""
        # An iframe or a worker needs a real frame between two moves of its clocks.
        may_omit_paint = query > 0 and not self._latest and not self._calls
        main = await read_activity(self._page.main_frame, query, after_frame, may_omit_paint)
        others, busy = await self._read_frames_and_workers(query)
        page = PageActivity.combine([main, *others]) if others else main
        return Reading(page, self._requests.read(page), busy)

    async def check(self, reading: Reading) -> bool:
        """Return true if a reading shows nothing to wait for, except perhaps the next frame."""
        return await self._decide(reading) in (SETTLED, ONE_MORE_FRAME)

    async def wait(self, after_frame: bool = False) -> bool:
        """Wait until the page has settled, or warn. Return true if it did something new meanwhile."""
        if self._has_given_up:
            return False
        self._follow_document()
        self._rules.resume()
        count, verdict, began = self._rules.new_content_count, ONE_MORE_FRAME, time.monotonic()
        try:
            while True:
                reading = await self.read(verdict.skip_ms, after_frame)
                verdict = await self._decide(reading)
                left_s = self._bound_s - self._waited_s - (time.monotonic() - began)
                if not verdict.is_waiting or left_s <= 0:
                    break
                await self._pause(reading, verdict, min(left_s, _MAX_SLEEP_S))
                after_frame = True
        finally:
            self._waited_s += time.monotonic() - began
        if verdict.pending:
            await self._give_up(verdict.pending)
        return self._rules.new_content_count > count

    def _follow_document(self) -> None:
        frame = self._page.main_frame
        if frame.loader_id != self._loader_id:
            self._loader_id, self._read_at = frame.loader_id, time.monotonic()
            self._rules = SettlingRules(self._options.waits_for_animations, self._options.may_skip_time)
            self._visited_urls.append(frame.url.partition("?")[0])

    async def _decide(self, reading: Reading) -> Verdict:
        self._follow_document()
        # A page that reloads itself on a timer would never be captured, so its timers count only the first time.
        if self._visited_urls[-1] in self._visited_urls[:-1]:
            network = replace(reading.network, streams=(), polling=(), has_polled=False)
            reading = Reading(reading.page.without_timers(), network, reading.busy)
        elif self._options.follows_own_wait:
            reading = replace(reading, page=reading.page.without_timers_after(_TIMER_AFTER_OWN_WAIT_MS))
        elapsed_s, self._read_at = time.monotonic() - self._read_at, time.monotonic()
        self._verdict = self._rules.decide(reading, elapsed_s)
        may_be_loading = self._verdict is SETTLED and reading.may_replace_placeholder
        if may_be_loading and (placeholder := await find_placeholder(self._list_frames())):
            self._verdict = self._rules.decide_on_placeholder(placeholder)
        return self._verdict

    async def _pause(self, reading: Reading, verdict: Verdict, at_most_s: float) -> None:
        """Sleep for as long as no reading could end the wait, since each costs the browser a frame."""
        until = time.monotonic() + at_most_s
        if reading.network.awaited:
            while self._requests.is_any_open(reading.network.awaited) and time.monotonic() < until:
                await asyncio.sleep(_REQUEST_POLL_S)
        elif reading.page.has_timer:
            await asyncio.sleep(min(reading.page.timer_ms / 1000, at_most_s))
        elif not (verdict.skip_ms or verdict is ONE_MORE_FRAME):
            await asyncio.sleep(_READING_INTERVAL_S)

    def _list_frames(self) -> list[Frame]:
        main_frame, *iframes = self._page.frames
        readable = (frame for frame in iframes if frame.url and not frame.is_in_pdf_viewer)
        return [main_frame, *(frame for frame in readable if frame not in self._ignored_frames)]

    async def _read_frames_and_workers(self, query: int) -> tuple[list[PageActivity], tuple[str, ...]]:
        """Return their latest states, and the names of those that are too busy to respond."""
        frames = self._list_frames()[1:]
        targets = self._context.targets.values()
        workers = [target for target in targets if target.type == "worker" and target.page is self._page]
        sources: list[Frame | Target] = [*frames, *workers]
        sources = [source for source in sources if source not in self._ignored]
        self._calls = {
            source: self._calls.get(source) or asyncio.create_task(_read_unless_gone(source, query))
            for source in sources
        }
        if self._calls:
            await asyncio.wait(self._calls.values(), timeout=_RESPONSE_S)
        answers = {source: self._calls.pop(source).result() for source in sources if self._calls[source].done()}
        self._latest = {source: state for source in sources if (state := answers.get(source, self._latest.get(source)))}
        busy = (f"the frame {source.url}" if isinstance(source, Frame) else "a worker" for source in self._calls)
        return list(self._latest.values()), tuple(busy)

    async def _give_up(self, pending: tuple[str, ...]) -> None:
        """Warn, and stop waiting for these things, also in later captures."""
        names = list(dict.fromkeys(pending))
        more = f", and {len(names) - _NAMED_IN_WARNING} more" if len(names) > _NAMED_IN_WARNING else ""
        listed = ", ".join(names[:_NAMED_IN_WARNING]) + more
        self._warn("not_settled", f"The page had not settled. It was still waiting for {listed}.")
        self._has_given_up = True
        self._ignored.update(self._calls)
        self._requests.forget_open()
        await self.read(FORGET_TASKS)


async def _read_unless_gone(source: Frame | Target, query: int) -> PageActivity | None:
    with contextlib.suppress(BrowserError):
        return await read_activity(source, query)
    return None

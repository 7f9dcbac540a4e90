"""Decides which open page is rendered next. There is a hub only while a page is open."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from django import db

from apps.console.components.readings import Readings
from apps.console.live import budget, fragments, sessions
from apps.console.live.clients import CloseCode, LiveClient
from apps.console.live.fragments import PageURL
from apps.core.events.event_log import PgNotification
from apps.core.events.pg_listener import CONNECTED
from apps.core.system import background

logger = logging.getLogger(__name__)

TICK_S = 0.1
MIN_RENDER_INTERVAL_S = 0.6
"""The least time from one rendering of a page to the next."""
CLOCK_REFRESH_S = 3.0
"""How often a page that watches `clock` is rendered without an event."""
REFRESH_S = 30.0
"""The same for any other page."""
ACCESS_CHECK_S = 5.0
"""Signing out and a session's expiry log no event, so access is also checked this often."""
_SLOW_RENDER_S = 0.2
"""Other pages wait no longer for one that is being rendered."""
_ACCESS_TOPICS = {"user", "class", CONNECTED.kind}

_T = TypeVar("_T")
# Few, so that slow pages cannot take the pool's connections from the API, nor its threads from anyone.
_render_threads = ThreadPoolExecutor(3, "live")


async def run_in_thread(read: Callable[..., _T], *args: Any, threads: ThreadPoolExecutor | None = None) -> _T:
    def and_give_the_connection_back() -> _T:
        with closing(db.connection):
            return read(*args)

    return await asyncio.get_running_loop().run_in_executor(threads, and_give_the_connection_back)


class _Feed:
    """The readers of one address."""

    def __init__(self, address: PageURL) -> None:
        self.address = address
        self.readers: set[LiveClient] = set()
        self.account = budget.PageBudget()
        self.rendering: asyncio.Task[None] | None = None
        self._watches: set[str] = set()
        self._heard: set[str] = set()
        self._rendered_at, self._changed_at = -math.inf, time.monotonic()

    def notice(self, words: set[str], now: float) -> None:
        # Kept until a rendering has ended, since that may change what the page watches.
        self._heard |= words
        if not self.rendering:
            is_old = now - self._changed_at >= (CLOCK_REFRESH_S if "clock" in self._watches else REFRESH_S)
            if is_old or self._heard & self._watches or self._heard & _ACCESS_TOPICS:
                self._changed_at = now
                for reader in self.readers:
                    reader.is_behind = True
            self._heard.clear()

    def is_due(self, now: float) -> bool:
        if self.rendering or now - self._rendered_at < MIN_RENDER_INTERVAL_S:
            return False
        # A page that has just been opened, or has come back, catches up on credit.
        return any(client.is_new or self.account.credit_s > 0 for client in self._waiting())

    def _waiting(self) -> list[LiveClient]:
        return [
            client for client in self.readers if client.is_behind and not client.is_busy and not client.closing.done()
        ]

    async def render(self) -> None:
        self._rendered_at, waiting = time.monotonic(), self._waiting()
        # What a reader watches is known only from its own rendering.
        watches = set() if len(waiting) == len(self.readers) else set(self._watches)
        readings: Readings = {}
        try:
            while waiting:
                user = waiting[0].user
                fragment = await run_in_thread(fragments.render, self.address, user, readings, threads=_render_threads)
                self.account.charge(fragment.cpu_s, fragment.waits_s)
                watches |= fragment.watches
                sharing = {client for client in waiting if fragment.audience.includes(client.user)}
                for reader in sharing:
                    reader.is_behind = reader.is_new = False
                    if fragment.gzipped_html:
                        reader.show(fragment.gzipped_html)
                    else:
                        reader.close(CloseCode.TRY_LATER if fragment.status >= 500 else CloseCode.NOT_LIVE)
                waiting = [client for client in waiting if client not in sharing and not client.closing.done()]
        except Exception:
            logger.exception("A live page could not be rendered.")
            for reader in waiting:
                reader.close(CloseCode.TRY_LATER)
        finally:
            self._watches, self.rendering = watches, None


class _Hub:
    def __init__(self) -> None:
        self.feeds: dict[PageURL, _Feed] = {}
        self.heard: set[str] = set()
        self.task = asyncio.create_task(background.keep_running("live pages", self._run))

    def _readers(self) -> list[LiveClient]:
        return [reader for feed in self.feeds.values() for reader in feed.readers]

    def weigh(self) -> None:
        pages = Counter(reader.login.user_id for reader in self._readers())
        for feed in self.feeds.values():
            feed.account.users = sum(1 / pages[reader.login.user_id] for reader in feed.readers)

    async def _run(self) -> None:
        checked_at = paid_at = time.monotonic()
        while True:
            words, self.heard = self.heard, set()
            if words & _ACCESS_TOPICS or time.monotonic() - checked_at >= ACCESS_CHECK_S:
                checked_at = time.monotonic()
                await self._check_access()
            now = time.monotonic()
            budget.distribute_credit(now - paid_at, (feed.account for feed in self.feeds.values()))
            paid_at = now
            for feed in self.feeds.values():
                feed.notice(words, now)
            if due := [feed for feed in self.feeds.values() if feed.is_due(now)]:
                quietest = max(due, key=lambda feed: feed.account.credit_s)
                quietest.rendering = asyncio.create_task(quietest.render())
                await asyncio.wait([quietest.rendering], timeout=_SLOW_RENDER_S)
            else:
                await asyncio.sleep(TICK_S)

    async def _check_access(self) -> None:
        readers, why = self._readers(), CloseCode.ACCESS_ENDED
        try:
            standings = await run_in_thread(sessions.check_access, {reader.login for reader in readers})
        except db.Error:
            standings, why = {}, CloseCode.TRY_LATER
        for reader in readers:
            if standing := standings.get(reader.login):
                reader.confirm(standing)
            else:
                reader.close(why)


_hub: _Hub | None = None


def handle_notification(hint: PgNotification) -> None:
    if _hub:
        subject_type = hint.kind.partition(".")[0]
        _hub.heard.update(("*", subject_type, f"{subject_type}:{hint.subject}"))


def add_client(reader: LiveClient) -> None:
    global _hub
    _hub = _hub or _Hub()
    _hub.feeds.setdefault(reader.address, _Feed(reader.address)).readers.add(reader)
    _hub.weigh()


def remove_client(reader: LiveClient) -> None:
    global _hub
    assert _hub
    feed = _hub.feeds[reader.address]
    feed.readers.remove(reader)
    if not feed.readers:
        del _hub.feeds[reader.address]
    _hub.weigh()
    if not _hub.feeds:
        _hub.task.cancel()
        _hub = None

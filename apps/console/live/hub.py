"""Decide which open page is rendered next. The hub runs only while at least one page is open.

A page watches topics: an event's subject type (`job`), one subject (`job:ID`), any event (`*`) or time (`clock`).
"""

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

from apps.console.live import budget, fragments, sessions
from apps.console.live.clients import CloseCode, LiveClient
from apps.core.events.event_log import PgNotification
from apps.core.events.pg_listener import CONNECTED
from apps.core.system import background

logger = logging.getLogger(__name__)

TICK_S = 0.1
MIN_RENDER_INTERVAL_S = 0.6
CLOCK_REFRESH_S = 3.0
"""How often a page that watches `clock` is rendered without an event."""
REFRESH_S = 30.0
"""How often any other page is rendered without an event."""
ACCESS_CHECK_S = 5.0
"""Signing out and a session's expiry log no event, so access is also polled this often."""
_SLOW_RENDER_S = 0.2
"""How long a rendering may take before the next page's is started beside it."""
_ACCESS_TOPICS = {"user", "class", CONNECTED.kind}
"""After these, a user's permissions may have changed."""

_T = TypeVar("_T")
# A small pool of its own, so that slow pages cannot use up the API's database connections or threads.
_render_threads = ThreadPoolExecutor(3, "live")


async def run_in_thread(function: Callable[..., _T], *args: Any, threads: ThreadPoolExecutor | None = None) -> _T:
    """Call a function that uses the database, and then return its connection to the pool."""

    def call() -> _T:
        with closing(db.connection):
            return function(*args)

    return await asyncio.get_running_loop().run_in_executor(threads, call)


class _OpenPage:
    """Tracks when one client's page needs rendering again."""

    def __init__(self, client: LiveClient) -> None:
        self.client = client
        self.budget = budget.PageBudget()
        self.render_task: asyncio.Task[None] | None = None
        self._is_stale = True
        self._watches = frozenset[str]()
        self._topics: set[str] = set()
        self._rendered_at, self._stale_at = -math.inf, time.monotonic()

    def update_staleness(self, topics: set[str], now: float) -> None:
        # Topics are kept until a rendering in progress ends, because it may change what the page watches.
        self._topics |= topics
        if not self.render_task:
            is_old = now - self._stale_at >= (CLOCK_REFRESH_S if "clock" in self._watches else REFRESH_S)
            if is_old or self._topics & self._watches or self._topics & _ACCESS_TOPICS:
                self._is_stale, self._stale_at = True, now
            self._topics.clear()

    def is_due(self, now: float) -> bool:
        if self.render_task or self.client.is_busy or self.client.close_code.done():
            return False
        return self._is_stale and self.budget.credit_s > 0 and now - self._rendered_at >= MIN_RENDER_INTERVAL_S

    async def render(self) -> None:
        self._rendered_at, self._is_stale = time.monotonic(), False
        try:
            fragment = await run_in_thread(fragments.render, self.client.url, self.client.user, threads=_render_threads)
            self.budget.charge(fragment.cpu_s, fragment.waits_s)
            self._watches = fragment.watches
            if fragment.gzipped_html:
                self.client.send_if_changed(fragment.gzipped_html)
            elif fragment.status == 403:
                self.client.close(CloseCode.ACCESS_ENDED)
            else:
                self.client.close(CloseCode.TRY_LATER if fragment.status >= 500 else CloseCode.NOT_LIVE)
        except Exception:
            logger.exception("Could not render a live page. Its WebSocket is closed, and the page will reconnect.")
            self.client.close(CloseCode.TRY_LATER)
        finally:
            self.render_task = None


class _Hub:
    def __init__(self) -> None:
        self.pages: dict[LiveClient, _OpenPage] = {}
        self.topics: set[str] = set()
        self.task = asyncio.create_task(background.keep_running("live pages", self._run))

    def update_shares(self) -> None:
        pages_by_user = Counter(client.login.user_id for client in self.pages)
        for client, page in self.pages.items():
            page.budget.user_share = 1 / pages_by_user[client.login.user_id]

    async def _run(self) -> None:
        checked_at = credited_at = time.monotonic()
        while True:
            topics, self.topics = self.topics, set()
            if topics & _ACCESS_TOPICS or time.monotonic() - checked_at >= ACCESS_CHECK_S:
                checked_at = time.monotonic()
                await self._check_access()
            now = time.monotonic()
            budget.distribute_credit(now - credited_at, (page.budget for page in self.pages.values()))
            credited_at = now
            for page in self.pages.values():
                page.update_staleness(topics, now)
            if due := [page for page in self.pages.values() if page.is_due(now)]:
                quietest = max(due, key=lambda page: page.budget.credit_s)
                quietest.render_task = asyncio.create_task(quietest.render())
                await asyncio.wait([quietest.render_task], timeout=_SLOW_RENDER_S)
            else:
                await asyncio.sleep(TICK_S)

    async def _check_access(self) -> None:
        clients, close_code = list(self.pages), CloseCode.ACCESS_ENDED
        try:
            allowed = await run_in_thread(sessions.check_access, {client.login for client in clients})
        except db.Error:
            allowed, close_code = {}, CloseCode.TRY_LATER
        for client in clients:
            if access := allowed.get(client.login):
                client.confirm_access(access)
            else:
                client.close(close_code)


_hub: _Hub | None = None


def handle_notification(notification: PgNotification) -> None:
    if _hub:
        subject_type = notification.kind.partition(".")[0]
        _hub.topics.update(("*", subject_type, f"{subject_type}:{notification.subject}"))


def add_client(client: LiveClient) -> None:
    global _hub
    _hub = _hub or _Hub()
    _hub.pages[client] = _OpenPage(client)
    _hub.update_shares()


def remove_client(client: LiveClient) -> None:
    global _hub
    assert _hub
    del _hub.pages[client]
    _hub.update_shares()
    if not _hub.pages:
        _hub.task.cancel()
        _hub = None

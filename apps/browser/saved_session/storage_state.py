"""Loads and saves an identity's session: Playwright's storage state, plus a `sessionStorage` list for each origin."""

import asyncio
import contextlib
import json
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from ada_url import URL

from apps.browser.cdp.frame import Frame
from apps.browser.cdp.page import Page
from apps.browser.failures import BrowserError, context_refused
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.interception import InterceptionRule, PausedRequest
from apps.browser.page.tab import Tab
from apps.browser.page.tabs import Tabs
from apps.browser.saved_session import cookies, origin_storage
from apps.core.failures import JobFailed

SAVE_S = 7

StoredSession = dict[str, Any]

_SESSION_STORAGE = "sessionStorage"
_KINDS = ("localStorage", "indexedDB", _SESSION_STORAGE)
_OPEN_TRIES = 3


class SessionStore:
    """Reads and writes each origin's storage in an empty document of that origin."""

    def __init__(self, tabs: Tabs, session: StoredSession, builder: OutcomeBuilder) -> None:
        self._tabs = tabs
        self._last = session
        self._builder = builder
        self._origins: dict[str, dict[str, Any]] = {}
        for origin in session.get("origins", []):  # an imported file may name an origin twice
            self._origins.setdefault(origin["origin"], {}).update(origin)
        self._visited: defaultdict[Page, set[str]] = defaultdict(set)
        """The origins that may have sessionStorage in each page."""

    async def load(self) -> None:
        """Write the session once, before the first page. A script in each document would restore spent tokens."""
        tab = self._tabs.first
        await cookies.write_cookies(self._tabs.context, self._last.get("cookies", []))
        if origins := {name: origin for name, origin in self._origins.items() if any(map(origin.get, _KINDS))}:
            async with self._serve_blank_pages(tab):
                for name, origin in origins.items():
                    await self._write_origin(tab, name, origin)
                await tab.goto("about:blank")
                await tab.wait_for_load()
            await tab.session.send("Page.resetNavigationHistory")
        self._visited[tab.page] = {name for name, origin in origins.items() if origin.get(_SESSION_STORAGE)}
        self._tabs.context.on("framenavigated", self._record_origin)

    async def save(self, used_tabs: list[Tab]) -> None:
        """Read the session into the outcome. `used_tabs` are the job's first tab, and the popups that it went on in."""
        context, outcome = self._tabs.context, self._builder.outcome
        try:
            async with asyncio.timeout(SAVE_S):
                # Cookies come from the browser and not from the page, so they can be read even if the page hangs.
                last_origins = self._last.get("origins", [])
                outcome.session = {"cookies": await cookies.read_cookies(context), "origins": last_origins}
                origins = await self._read_origins(used_tabs)
                outcome.session = {"cookies": await cookies.read_cookies(context), "origins": origins}
        except (BrowserError, JobFailed, TimeoutError):
            warn_not_saved(self._builder)

    async def _write_origin(self, tab: Tab, name: str, origin: dict[str, Any]) -> None:
        try:
            await _open_origin(tab, name)
            lost = await tab.call(origin_storage.WRITE_STORAGE, json.dumps(origin))
        except BrowserError as error:
            if tab.session.unavailable_reason:
                raise
            raise context_refused(f"The storage of {name} could not be restored: {error}") from error
        for type_name in lost:
            _mark_uncertain(self._builder, f"An IndexedDB record of {name} was left out: its {type_name} is not valid.")

    async def _read_origins(self, used_tabs: list[Tab]) -> list[dict[str, Any]]:
        first, *popups = used_tabs
        own, per_tab = set(self._visited[first.page]), dict[str, Any]()
        # A popup starts with an empty or a stale copy of sessionStorage, so an earlier tab's takes precedence.
        for tab in popups:
            if not tab.page.is_closed and (unread := sorted(self._visited[tab.page] - own - per_tab.keys())):
                async with self._serve_blank_pages(tab):
                    for name in unread:
                        await _open_origin(tab, name)
                        per_tab[name] = await tab.call(origin_storage.READ_SESSION_STORAGE)
        if first.page.is_closed:  # its sessionStorage has gone with it, so the last saved one stays
            per_tab = {name: origin.get(_SESSION_STORAGE) for name, origin in self._origins.items()} | per_tab
            first, own = await self._tabs.open(), set()
        names = dict.fromkeys([*self._origins, *sorted(set().union(*self._visited.values()))])
        origins = []
        async with self._serve_blank_pages(first) if names else contextlib.nullcontext():
            for name in names:
                await _open_origin(first, name)
                origin = await self._read_origin(first, name)
                items = await first.call(origin_storage.READ_SESSION_STORAGE) if name in own else per_tab.get(name)
                origins.append(origin | {_SESSION_STORAGE: items} if items else origin)
        return [origin for origin in origins if any(map(origin.get, _KINDS))]

    async def _read_origin(self, tab: Tab, name: str) -> dict[str, Any]:
        storage: dict[str, Any] = json.loads(await tab.call(origin_storage.READ_STORAGE))
        for type_name in storage.pop("lost"):
            message = f"An IndexedDB record of {name} was left out: its {type_name} cannot be exported."
            _mark_uncertain(self._builder, message)
        return {"origin": name} | storage

    def _record_origin(self, page: Page, frame: Frame) -> None:
        if frame.url.startswith("http"):
            with contextlib.suppress(ValueError):
                self._visited[page].add(URL(frame.url).origin)

    @contextlib.asynccontextmanager
    async def _serve_blank_pages(self, tab: Tab) -> AsyncIterator[None]:
        """Serve an empty page for every URL, so that neither the site nor its service worker is involved."""

        def serve_blank(paused: PausedRequest) -> bool:
            if is_navigation := paused.is_navigation_of(tab.page) and not paused.has_response:
                paused.fulfill("text/html")
            return is_navigation

        await tab.session.send("Network.setBypassServiceWorker", {"bypass": True})
        async with self._tabs.interceptor.applying(InterceptionRule([{"resourceType": "Document"}], serve_blank)):
            yield
        await tab.session.send("Network.setBypassServiceWorker", {"bypass": False})


def warn_not_saved(builder: OutcomeBuilder) -> None:
    kept = "Its cookies were saved over its last good storage" if builder.outcome.session else "The last good one stays"
    _mark_uncertain(builder, f"The identity's session could not be read back. {kept}.")


def warn_unfinished_requests(builder: OutcomeBuilder, urls: list[str]) -> None:
    for url in urls:
        _mark_uncertain(builder, f"The job ended before {url} had answered, so the site may know a newer session.")


def _mark_uncertain(builder: OutcomeBuilder, message: str) -> None:
    builder.outcome.session_uncertain = True
    builder.warn("session_not_saved", message)


async def _open_origin(tab: Tab, origin: str) -> None:
    """Open an origin, with retries: the site's page may start a navigation of its own, which interrupts ours."""
    for _ in range(_OPEN_TRIES):
        with contextlib.suppress(BrowserError, JobFailed):
            await tab.goto(origin, "load")
            await tab.wait_for_load()
            if await tab.call("() => location.origin") == URL(origin).origin:
                return
    raise BrowserError(f"{origin} could not be opened.")

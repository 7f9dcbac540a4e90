"""Loads and saves an identity's session: Playwright's storage state, plus a `sessionStorage` list for each origin."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from playwright.async_api import BrowserContext, Route
from playwright.async_api import Error as PlaywrightError

from apps.browser.login import indexeddb
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.interception import ignore_if_closed
from apps.browser.page.tab import Tab

SAVE_S = 7

StoredSession = dict[str, Any]

_SESSION_STORAGE = "sessionStorage"
_WRITE = "items => items.forEach(({name, value}) => sessionStorage.setItem(name, value))"
_READ = """() => Array.from({length: sessionStorage.length}, (_, at) => sessionStorage.key(at)).sort()
  .map(name => ({name, value: sessionStorage.getItem(name)}))"""


def to_playwright_state(session: StoredSession) -> Any:
    """Return the part of the session that Playwright loads by itself."""
    origins = [{"localStorage": [], **origin} for origin in session.get("origins", [])]
    for origin in origins:
        origin.pop(_SESSION_STORAGE, None)
    stored = [origin for origin in origins if origin["localStorage"] or origin.get("indexedDB")]
    return {"cookies": session.get("cookies", []), "origins": stored}


async def load_session(tab: Tab, session: StoredSession) -> None:
    """Write the rest of the session once, before the first page. An init script would restore spent tokens."""
    origins = session.get("origins", [])
    if origins := [origin for origin in origins if origin.get(_SESSION_STORAGE) or indexeddb.is_packed(origin)]:
        async with _serve_blank_pages(tab):
            for origin in origins:
                await tab.page.goto(origin["origin"])
                await tab.page.evaluate(_WRITE, origin.get(_SESSION_STORAGE, []))
                if indexeddb.is_packed(origin):
                    await indexeddb.unpack(tab.page)
            await tab.page.goto("about:blank")


async def save_session(context: BrowserContext, tabs: list[Tab], last: StoredSession, builder: OutcomeBuilder) -> None:
    outcome = builder.outcome
    try:
        async with asyncio.timeout(SAVE_S):
            # Cookies come from the browser and not from the page, so they can be read even if the page hangs.
            outcome.session = {"cookies": await context.cookies(), "origins": last.get("origins", [])}
            per_tab: dict[str, Any] = {}
            for tab in tabs:
                if tab is tabs[0] or not tab.page.is_closed():
                    # A popup starts with an empty or a stale copy, so an earlier tab's takes precedence.
                    per_tab |= await _read_session_storage(tab, tab.origins - per_tab.keys())
            outcome.session = _merge_session_storage(await _read_storage_state(context, tabs[0], builder), per_tab)
    except (PlaywrightError, TimeoutError):
        warn_not_saved(builder)


def warn_not_saved(builder: OutcomeBuilder) -> None:
    kept = "Its cookies were saved over its last good storage" if builder.outcome.session else "The last good one stays"
    _mark_uncertain(builder, f"The identity's session could not be read back. {kept}.")


def warn_unfinished_requests(builder: OutcomeBuilder, urls: list[str]) -> None:
    for url in urls:
        _mark_uncertain(builder, f"The job ended before {url} had answered, so the site may know a newer session.")


def _mark_uncertain(builder: OutcomeBuilder, message: str) -> None:
    builder.outcome.session_uncertain = True
    builder.warn("session_not_saved", message)


async def _read_storage_state(context: BrowserContext, tab: Tab, builder: OutcomeBuilder) -> Any:
    state, stale = await context.storage_state(indexed_db=True), False
    if origins := [origin["origin"] for origin in state["origins"] if indexeddb.may_need_packing(origin)]:
        async with _serve_blank_pages(tab):
            for origin in origins:
                await _open_origin(tab, origin)
                changed, lost = await indexeddb.pack(tab.page)
                stale |= changed
                for type_name in sorted(set(lost)):
                    message = f"An IndexedDB record of {origin} was left out: its {type_name} cannot be exported."
                    _mark_uncertain(builder, message)
    return await context.storage_state(indexed_db=True) if stale else state


async def _read_session_storage(tab: Tab, unread: set[str]) -> dict[str, Any]:
    """Read each origin's sessionStorage, which needs a document of that origin in the same tab."""
    storage = {}
    if origins := sorted(unread):
        async with _serve_blank_pages(tab):
            for origin in origins:
                await _open_origin(tab, origin)
                storage[origin] = await tab.page.evaluate(_READ)
    return storage


async def _open_origin(tab: Tab, origin: str) -> None:
    """Open an origin, with one retry: the site's page may start a navigation of its own, which interrupts ours."""
    with contextlib.suppress(PlaywrightError):
        await tab.page.goto(origin)
        return
    await tab.page.goto(origin)


def _merge_session_storage(state: Any, per_tab: dict[str, Any]) -> StoredSession:
    origins = {origin["origin"]: origin for origin in state["origins"]}
    for name, items in per_tab.items():
        if items:
            origins.setdefault(name, {"origin": name, "localStorage": []})[_SESSION_STORAGE] = items
    return {"cookies": state["cookies"], "origins": list(origins.values())}


@contextlib.asynccontextmanager
async def _serve_blank_pages(tab: Tab) -> AsyncIterator[None]:
    """Serve an empty page for every URL, so that neither the site nor its service worker is involved."""

    async def blank(route: Route) -> None:
        await route.fulfill(content_type="text/html", body="")

    await tab.session.send("Network.enable")
    await tab.session.send("Network.setBypassServiceWorker", {"bypass": True})
    await tab.page.route("**/*", ignore_if_closed(blank))
    yield
    await tab.page.unroute("**/*")
    await tab.session.send("Network.setBypassServiceWorker", {"bypass": False})
    await tab.session.send("Network.disable")

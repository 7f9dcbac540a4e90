"""Removes what a job has left in a context, except cached static files and compiled code."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from apps.browser.cdp import emulation
from apps.browser.cdp.connection import list_methods
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.frame import Frame
from apps.browser.cdp.page import Page
from apps.browser.failures import BrowserError
from apps.browser.page.request_options import get_origin
from apps.browser.reuse.http_cache import CachedResponses, clear_memory_cache

BLANK = "about:blank"

_NO_ORIGIN = "null"
_DISABLE_SCRIPTS = ("Emulation.setScriptExecutionDisabled", {"value": True})
# Returns whether the document may use storage. A sandboxed frame may not, nor in the full build a cross-site one.
_GO_TO_BLANK = "() => { location.replace('about:blank'); try { return !!sessionStorage; } catch { return false; } }"
_CLEAR_STORAGE = "() => { name = ''; sessionStorage.clear(); localStorage.clear(); return origin; }"
# These leave nothing in a session once its document has gone, or only what `reset_session` undoes.
_RESETTABLE_METHODS = list_methods(
    DOM="getBoxModel getFrameOwner resolveNode",
    Emulation="setDeviceMetricsOverride setEmulatedMedia setScriptExecutionDisabled",
    Fetch="continueRequest continueResponse continueWithAuth disable enable failRequest fulfillRequest",
    IO="close read",
    Page="captureScreenshot createIsolatedWorld getLayoutMetrics navigate printToPDF resetNavigationHistory",
    Runtime="callFunctionOn getHeapUsage releaseObject",
    Storage="clearDataForOrigin",
)


class ContextCleaner:
    """Watches a context while a job uses it, and cleans it afterwards.

    Emulation, interception and injected scripts belong to a CDP session. The caller resets or replaces that.
    """

    def __init__(self, context: BrowserContext, cache: CachedResponses) -> None:
        self.has_cached_credentials = False
        """A page has requested a URL with a password. Chromium remembers that, and CDP cannot make it forget."""
        self._context = context
        self._cache = cache
        self._page = context.pages[0]
        self._page.session.sent_methods.clear()
        self._origins: set[str] = set()
        self._session_storage_users: dict[str, set[str]] = {}
        """The origins that may have sessionStorage in the first page, each with the loader ids of its documents."""
        self._changed = asyncio.Event()
        context.on("framenavigated", self._on_navigated)
        context.on("request", lambda request: self._check_for_credentials(request.url))
        context.on("Network.webSocketCreated", lambda _, event: self._check_for_credentials(event["url"]))
        context.on("response", cache.record)
        for event in ("framedetached", "targetclosed"):
            context.on(event, lambda *_: self._changed.set())

    async def clean(self, *, had_input: bool, needs_opaque_origin: bool) -> Page:
        """Return the context's only page, which is blank. The gate must be shut, and the caller sets a timeout.

        The blank document may keep the last site's origin and Content Security Policy, unless `needs_opaque_origin`.
        """
        context = self._context
        for target in context.targets.values():
            if target.has_documents:
                target.session.post(*_DISABLE_SCRIPTS)
        await self._close_other_pages()
        if not self._page.is_closed:
            await self._empty_frame(self._page.main_frame)
        if self._page.is_closed or any(self._session_storage_users.values()):
            # Only a document of an origin can clear its sessionStorage, and a new page starts without any.
            self._page = await context.new_page()
            await self._close_other_pages()
        elif needs_opaque_origin:
            await self._navigate(self._page.main_frame, self._page.session.send("Page.navigate", {"url": BLANK}))
        if self._page.main_frame.url != BLANK:
            raise BrowserError("The page did not go to a blank document.")
        if any(target.type == "service_worker" for target in context.targets.values()):
            await self._stop_service_workers()
        # A worker could still write to storage. A stopped service worker's target stays until its session ends.
        await self._wait_until(lambda: sum(target.type != "service_worker" for target in context.targets.values()) == 1)
        if had_input:  # or the next page would show :hover where the mouse was left
            await self._page.session.send("Input.dispatchMouseEvent", {"type": "mouseMoved", "x": -1, "y": -1})
        await asyncio.gather(
            self._clear_origins("all"),
            self._clear_cache(),
            self._page.session.send("Page.resetNavigationHistory"),
            context.browser.send("Storage.clearCookies", {"browserContextId": context.id}),
        )
        return self._page

    def reset_session(self) -> bool:
        """Undo what the job set in the clean page's session. Return false if only a new session would do that.

        Keeping the session is faster: emulating the screen in a new one empties the renderer's memory cache.
        """
        session = self._page.session
        if session.sent_methods - _RESETTABLE_METHODS or len(self._context.targets) > 1:
            return False
        session.post("Emulation.setScriptExecutionDisabled", {"value": False})
        if "Emulation.setDeviceMetricsOverride" in session.sent_methods:
            session.post("Emulation.setDeviceMetricsOverride", emulation.build_metrics(self._context.device))
        if "Emulation.setEmulatedMedia" in session.sent_methods:
            session.post("Emulation.setEmulatedMedia", emulation.build_media(self._context.device))
        if "Fetch.enable" in session.sent_methods:
            session.post("Fetch.disable")
        return True

    async def _close_other_pages(self) -> None:
        while others := [page for page in self._context.pages if page is not self._page]:
            await asyncio.gather(*(page.close() for page in others))

    async def _empty_frame(self, frame: Frame) -> None:
        """Replace a frame's document with a blank one of the same origin, and clear the storage that only it can reach.

        The site's own document could write to storage afterwards, since its promises still run.
        """
        origin = get_origin(frame.url)
        await asyncio.gather(*map(self._empty_frame, _find_frames_of_other_origins(frame, origin)))
        with contextlib.suppress(BrowserError):  # the frame has gone or has no origin, so its page is replaced
            loader_ids = {inner.loader_id for inner in frame.walk()}
            has_storage = await self._navigate(frame, frame.call(_GO_TO_BLANK))
            if has_storage or not frame.parent:
                self._session_storage_users.pop(await frame.call(_CLEAR_STORAGE), None)
            else:
                self._session_storage_users.get(origin, set()).difference_update(loader_ids)

    async def _navigate(self, frame: Frame, start: Awaitable[object]) -> object:
        """Return the result of `start`, once the frame has another document."""
        loader_id = frame.loader_id
        result = await start
        await self._wait_until(lambda: frame.loader_id != loader_id or frame.is_detached)
        return result

    async def _stop_service_workers(self) -> None:
        await self._clear_origins("service_workers")
        await self._page.session.send("ServiceWorker.enable")
        await self._page.session.send("ServiceWorker.stopAllWorkers")

    async def _clear_origins(self, storage_types: str) -> None:
        params = ({"origin": origin, "storageTypes": storage_types} for origin in self._origins)
        await asyncio.gather(*(self._page.session.send("Storage.clearDataForOrigin", each) for each in params))

    async def _clear_cache(self) -> None:
        if self._cache.must_clear:
            await self._page.session.send("Network.clearBrowserCache")
        if self._cache.must_clear or self._cache.must_clear_memory:
            await clear_memory_cache(self._page.session)
            self._cache.mark_cleared()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _on_navigated(self, page: Page, frame: Frame) -> None:
        if (origin := get_origin(frame.url)) != _NO_ORIGIN:
            self._origins.add(origin)
            if page is self._page:
                self._session_storage_users.setdefault(origin, set()).add(frame.loader_id)
        self._changed.set()

    def _check_for_credentials(self, url: str) -> None:
        self.has_cached_credentials |= url.startswith(("http:", "https:", "ws:", "wss:")) and "@" in url.split("/")[2]


def _find_frames_of_other_origins(frame: Frame, origin: str) -> list[Frame]:
    """Return the outermost frames below this one that have another origin."""
    found = []
    for child in frame.children:
        is_other = get_origin(child.url) not in (origin, _NO_ORIGIN)
        found += [child] if is_other else _find_frames_of_other_origins(child, origin)
    return found

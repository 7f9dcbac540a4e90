"""The browser context that a job runs in, with its gate, one blank page, and Playwright if the job needs it."""

import asyncio
import contextlib
import secrets
import time
from asyncio import FIRST_COMPLETED
from collections.abc import Awaitable, Coroutine
from contextvars import Context
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from apps.browser import failures
from apps.browser.automation.attachment import PlaywrightAttachment
from apps.browser.cdp import console
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.page import Page
from apps.browser.chromium import service_crashes
from apps.browser.chromium.launch import Chromium
from apps.browser.chromium.memory_watchdog import SuspectKill
from apps.browser.diagnostics import traces
from apps.browser.diagnostics.collector import MAX_LOG_ENTRIES
from apps.browser.executors.selection import needs_playwright
from apps.browser.failures import BrowserError
from apps.browser.relay.client import ClientOptions
from apps.browser.reuse.cleaner import ContextCleaner
from apps.browser.reuse.http_cache import CachedResponses
from apps.browser.settling.page_activity import TRACKER_SCRIPT
from apps.core.failures import JobFailed
from apps.core.local_lease import LocalLease
from apps.core.units import MB
from apps.egress.gate import Gate
from apps.egress.route_rules import RouteRules
from apps.egress.tls.client_certificate import ClientCertificate
from apps.jobspec.attempt import AttemptSpec, DeviceProfile, ReuseLimits, get_effective_device

T = TypeVar("T")

CLOSE_S = 7
CLEAN_S = 3
CONNECT_S = 3

_MAX_CONSOLE_ERRORS = 20
# A new renderer loads its fonts and its text layout code on first use.
_WARM_UP = """
  document.body.innerHTML = ["serif", "sans-serif"]
    .map(font => `<div style="font-family: ${font}"><h1>Aa</h1><table><tr><td style="border: solid">A0</table></div>`);
  document.body.offsetHeight;
  document.body.replaceChildren();
"""


@dataclass(frozen=True)
class ContextKey:
    """The settings that cannot change once a context is open."""

    route: RouteRules
    client_certificates: tuple[ClientCertificate, ...]
    device: DeviceProfile
    keeps_console: bool
    playwright: ClientOptions | None
    """None for a job that needs no Playwright."""

    @classmethod
    def for_attempt(cls, spec: AttemptSpec) -> Self:
        diagnostics = spec.work.diagnostics
        options = ClientOptions(bool(spec.function), traces.SNAPSHOT_S if "trace" in diagnostics else None)
        playwright = options if needs_playwright(spec) else None
        return cls(
            spec.route, spec.client_certificates, get_effective_device(spec), "console" in diagnostics, playwright
        )


class JobContext:
    """A context that starts opening when it is created. Its gate stays closed until a job's lease opens it."""

    def __init__(self, chromium: Chromium, key: ContextKey) -> None:
        self.key = key
        self.gate = Gate(key.route, listed_only=chromium.sandbox.listed_only)
        self.gate.tls.enable(chromium.authority, key.client_certificates)
        chromium.gates.add(self.gate)
        self._chromium = chromium
        self.playwright = _create_attachment(chromium, key.playwright) if key.playwright else None
        self._services: service_crashes.RunningServices = {}
        self._context: asyncio.Future[BrowserContext] = _create_quiet_task(self._open_context())
        self._ready = _create_quiet_task(self._open_page())
        self._cleaner: ContextCleaner | None = None
        self.cache = CachedResponses()
        self.opened_at = time.monotonic()
        self.job_count = 0

    @property
    def is_ready(self) -> bool:
        return self._ready.done()

    @property
    def can_be_cleaned(self) -> bool:
        """Return true if `watch_for_reuse` was called, and the job has left nothing that cleaning would miss."""
        return self._cleaner is not None and not self._cleaner.has_cached_credentials and not self._is_damaged()

    @property
    def is_broken(self) -> bool:
        return bool(self.playwright and self.playwright.is_disconnected) or self._is_damaged()

    def _is_damaged(self) -> bool:
        if not self._ready.done():
            return False
        if self._ready.cancelled() or self._ready.exception():
            return True
        context = self._ready.result()
        is_damaged = bool(context.crashed_target_ids) or not context.pages
        return is_damaged or service_crashes.network_service_exited(self._services)

    async def wait_until_open(self) -> BrowserContext:
        await asyncio.wait([self._ready])
        if not self._context.exception() and self._context.result().crashed_target_ids:
            raise JobFailed(failures.RENDERER_KILLED)  # no site has run in it, so the page is not to blame
        return self._ready.result()

    def warm_up(self) -> None:
        """Load the fonts, if the context is open. A job waits for this, so it never runs in a site's document."""
        if self._ready.done() and not self.is_broken:
            self._ready = _create_quiet_task(_warm_up(self._ready.result()))

    def watch_for_reuse(self, context: BrowserContext) -> None:
        """Record what the job that is about to start leaves behind."""
        self._cleaner = ContextCleaner(context, self.cache)

    def start_cleaning(self, key: ContextKey, limits: ReuseLimits) -> None:
        """Start making the context as good as new, for a job with this key. If that fails, it is broken."""
        had_input = self.playwright is not None
        # When Playwright's session ends, Chromium resets some of the emulation in the worker's.
        may_keep_session = key == self.key and not had_input
        if self.playwright:
            self.playwright.detach()
        self.key = key
        self.playwright = _create_attachment(self._chromium, key.playwright) if key.playwright else None
        # Use empty context variables, or its errors would be logged under the ended job's ids.
        cleaning = self._clean(self._ready.result(), limits, had_input, may_keep_session)
        self._ready = Context().run(_create_quiet_task, cleaning)

    async def wait_until_clean(self, lease: LocalLease) -> bool:
        """Return false if cleaning fails or takes too long, or if the job that waits is stopped first."""
        if not self.is_ready:
            ended = asyncio.create_task(lease.ended())
            try:
                await asyncio.wait([self._ready, ended], timeout=CLEAN_S + CONNECT_S, return_when=FIRST_COMPLETED)
            finally:
                ended.cancel()
        return self.is_ready and not self.is_broken

    async def close(self, within_s: float = CLOSE_S, suspect_kill: SuspectKill | None = None) -> bool:
        """Close the context, and return true if it is known to be gone."""
        closed = False
        self._ready.cancel()
        if self.playwright:
            self.playwright.detach()
        try:
            with contextlib.suppress(BrowserError, TimeoutError):
                async with self._chromium.crashes.closing(suspect_kill), asyncio.timeout(within_s):
                    await asyncio.wait([self._context])  # one that opens after its job has ended must still be closed
                    if not self._context.exception():
                        await self._context.result().close()
                    closed = self._chromium.connected
        finally:
            if closed := closed or self._chromium.dead:
                self._chromium.gates.discard(self.gate)
                await self.gate.close()
        return closed

    def _build_init_script(self) -> str:
        # Each document and worker may log only as much as the job will read.
        log_limits = (MAX_LOG_ENTRIES + 1,) * 2 if self.key.keeps_console else (_MAX_CONSOLE_ERRORS, 0)
        return f"{TRACKER_SCRIPT};{console.build_limit_script(*log_limits)}"

    async def _open_context(self) -> BrowserContext:
        return await self._chromium.browser.new_context(self.key.device, self.gate.proxy_url, self._build_init_script())

    async def _open_page(self) -> BrowserContext:
        context = await asyncio.shield(self._context)
        self._services = await self._chromium.crashes.services.list_running()
        return await self._attach(context, context.new_page())

    async def _clean(
        self, used: BrowserContext, limits: ReuseLimits, had_input: bool, may_keep_session: bool
    ) -> BrowserContext:
        cleaner, self._cleaner = self._cleaner or ContextCleaner(used, self.cache), None
        async with self._chromium.crashes.closing(None), asyncio.timeout(CLEAN_S):
            await self.gate.reset()
            self.gate.tls.enable(self._chromium.authority, self.key.client_certificates)
            # A step or a function may run a script in the blank document. A capture always opens a page first.
            page = await cleaner.clean(had_input=had_input, needs_opaque_origin=self.playwright is not None)
            if await _measure_memory(page) > limits.max_memory_mb * MB:
                raise BrowserError("The page holds more memory than `max_memory_mb`.")
        kept = page if may_keep_session and cleaner.reset_session() else None
        context = self._chromium.browser.renew_context(used, self._build_init_script(), kept)
        self._context = asyncio.get_running_loop().create_future()
        self._context.set_result(context)
        attaching = context.adopt_page(page.id, page.session) if kept else context.attach_page(page.id)
        return await self._attach(context, attaching)

    async def _attach(self, context: BrowserContext, page: Awaitable[Page]) -> BrowserContext:
        context.on("crash", lambda _: self._ready.cancel())  # Playwright would wait for the dead page forever
        await page
        if self.playwright:
            await self.playwright.connect(context, self.gate.proxy_url)
        return context


def _create_attachment(chromium: Chromium, options: ClientOptions) -> PlaywrightAttachment:
    """A trace gets a folder of its own, which can be measured and which the browser cannot write to."""
    is_traced = options.snapshot_timeout_s is not None
    folder = chromium.folder / f"job-trace-{secrets.token_hex(8)}" if is_traced else chromium.browser.downloads_folder
    return PlaywrightAttachment(chromium.driver, chromium.relay, options, folder)


async def _measure_memory(page: Page) -> float:
    usage = await page.session.send("Runtime.getHeapUsage")
    return sum(usage.get(name, 0) for name in ("totalSize", "embedderHeapUsedSize", "backingStorageSize"))


async def _warm_up(context: BrowserContext) -> BrowserContext:
    await context.pages[0].session.send("Runtime.evaluate", {"expression": _WARM_UP})
    return context


def _create_quiet_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task whose exception asyncio does not log if nobody awaits it."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task

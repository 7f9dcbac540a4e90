"""The browser context that a job runs in, with its gate, one blank page, and Playwright if the job needs it."""

import asyncio
import contextlib
import secrets
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from apps.browser import failures
from apps.browser.automation.attachment import PlaywrightAttachment
from apps.browser.cdp import console
from apps.browser.cdp.context import BrowserContext
from apps.browser.chromium import service_crashes
from apps.browser.chromium.launch import Chromium
from apps.browser.chromium.memory_watchdog import SuspectKill
from apps.browser.diagnostics import traces
from apps.browser.diagnostics.collector import MAX_LOG_ENTRIES
from apps.browser.executors.selection import needs_playwright
from apps.browser.failures import BrowserError
from apps.browser.relay.client import ClientOptions
from apps.browser.settling.page_activity import TRACKER_SCRIPT
from apps.core.failures import JobFailed
from apps.egress.gate import Gate
from apps.egress.route_rules import RouteRules
from apps.egress.tls.client_certificate import ClientCertificate
from apps.jobspec.attempt import AttemptSpec, DeviceProfile, get_effective_device

T = TypeVar("T")

CLOSE_S = 7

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
        self._context = _create_quiet_task(self._open_context())
        self._ready = _create_quiet_task(self._open_page())

    @property
    def is_broken(self) -> bool:
        if self.playwright and self.playwright.is_disconnected:
            return True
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

    async def _open_context(self) -> BrowserContext:
        # Each document and worker may log only as much as the job will read.
        log_limits = (MAX_LOG_ENTRIES + 1,) * 2 if self.key.keeps_console else (_MAX_CONSOLE_ERRORS, 0)
        init_script = f"{TRACKER_SCRIPT};{console.build_limit_script(*log_limits)}"
        return await self._chromium.browser.new_context(self.key.device, self.gate.proxy_url, init_script)

    async def _open_page(self) -> BrowserContext:
        context = await asyncio.shield(self._context)
        context.on("crash", lambda _: self._ready.cancel())  # Playwright would wait for the dead page forever
        self._services = await self._chromium.crashes.services.list_running()
        await context.new_page()
        if self.playwright:
            await self.playwright.connect(context, self.gate.proxy_url)
        return context


def _create_attachment(chromium: Chromium, options: ClientOptions) -> PlaywrightAttachment:
    """A trace gets a folder of its own, which can be measured and which the browser cannot write to."""
    is_traced = options.snapshot_timeout_s is not None
    folder = chromium.folder / f"job-trace-{secrets.token_hex(8)}" if is_traced else chromium.browser.downloads_folder
    return PlaywrightAttachment(chromium.driver, chromium.relay, options, folder)


async def _warm_up(context: BrowserContext) -> BrowserContext:
    await context.pages[0].session.send("Runtime.evaluate", {"expression": _WARM_UP})
    return context


def _create_quiet_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task whose exception asyncio does not log if nobody awaits it."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task

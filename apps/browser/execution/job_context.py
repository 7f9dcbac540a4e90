"""The browser context that a job runs in, with its gate and one blank page."""

import asyncio
import contextlib
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from playwright.async_api import BrowserContext, Page
from playwright.async_api import Error as PlaywrightError

from apps.browser import failures
from apps.browser.chromium import service_crashes
from apps.browser.chromium.launch import Chromium
from apps.browser.chromium.memory_watchdog import SuspectKill
from apps.browser.diagnostics.collector import MAX_LOG_ENTRIES
from apps.browser.login import storage_state
from apps.browser.page.tab import AttachedPage, attach
from apps.core.failures import JobFailed
from apps.egress.gate import Gate
from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import AttemptSpec, DeviceProfile, get_effective_device

T = TypeVar("T")

CLOSE_S = 7

# Limits console output, since the browser and the driver each keep all that a page logs, even with no listener.
# driver_hooks.cjs finds this script by the name `quietConsole`, and runs it in workers too.
_QUIET_CONSOLE = """([errors, others]) => {
  const short = value => typeof value === "string" ? value.slice(0, 20000) : value;
  for (const [name, native] of Object.entries(console)) {
    if (typeof native !== "function" || name === "createTask") continue;
    console[name] = name === "context" ? () => console : function quietConsole(...values) {
      if (name === "assert" && values[0]) return;
      if ((name === "error" ? errors-- : others--) > 0) native(...values.slice(0, 10).map(short));
    };
  }
  let room = 5e6;
  for (const type of ["error", "unhandledrejection"]) globalThis.addEventListener?.(type, event => {
    if (room < 0) event.preventDefault();
    room -= 1000 + ((event.message ?? event.reason?.message ?? event.reason)?.length || 0);
  });
}"""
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
    """The settings that cannot change once a context is open, apart from an identity's storage."""

    route: RouteRules
    device: DeviceProfile
    keeps_console: bool

    @classmethod
    def for_attempt(cls, spec: AttemptSpec) -> Self:
        return cls(spec.route, get_effective_device(spec), "console" in spec.work.diagnostics)


class JobContext:
    """A context that starts opening when it is created. Its gate stays closed until a job's lease opens it."""

    def __init__(self, chromium: Chromium, key: ContextKey, session: storage_state.StoredSession | None = None) -> None:
        self.key = key
        self.gate = Gate(key.route, listed_only=chromium.sandbox.listed_only)
        chromium.gates.add(self.gate)
        self._chromium = chromium
        self._has_crashed = False
        self._services: service_crashes.RunningServices = {}
        self._context = _create_quiet_task(self._open_context(session))
        self._page = _create_quiet_task(self._open_page())

    @property
    def is_broken(self) -> bool:
        if not self._page.done():
            return self._has_crashed
        if self._has_crashed or self._page.cancelled() or self._page.exception():
            return True
        return self._page.result().page.is_closed() or service_crashes.network_service_exited(self._services)

    async def page(self) -> AttachedPage:
        await asyncio.wait([self._page])
        if self._has_crashed:  # no site has run in it, so the page is not to blame
            raise JobFailed(failures.RENDERER_KILLED)
        return self._page.result()

    def warm_up(self) -> None:
        """Load the fonts, if the context is open. A job waits for this, so it never runs in a site's document."""
        if self._page.done() and not self.is_broken:
            self._page = _create_quiet_task(_warm_up(self._page.result()))

    async def close(self, within_s: float = CLOSE_S, suspect_kill: SuspectKill | None = None) -> bool:
        """Close the context, and return true if it is known to be gone."""
        closed = False
        self._page.cancel()
        try:
            with contextlib.suppress(PlaywrightError, TimeoutError):
                async with self._chromium.crashes.closing(suspect_kill), asyncio.timeout(within_s):
                    await asyncio.wait([self._context])  # one that opens after its job has ended must still be closed
                    if not self._context.exception():
                        # Called on the class, since `run_function` replaces the instance's `close`.
                        await BrowserContext.close(self._context.result())
                    # Playwright's `close` also returns when the driver has died and left the context open.
                    closed = self._chromium.connected
        finally:
            if closed := closed or self._chromium.dead:
                self._chromium.gates.discard(self.gate)
                await self.gate.close()
        return closed

    async def _open_context(self, session: storage_state.StoredSession | None) -> BrowserContext:
        device = self.key.device
        options: dict[str, Any] = {
            "viewport": {"width": device.width, "height": device.height},
            "device_scale_factor": device.scale,
            "locale": device.locale,
            "timezone_id": device.timezone,
            "color_scheme": device.color_scheme,
            "user_agent": device.user_agent or None,
        }
        if device.latitude is not None and device.longitude is not None:
            options["geolocation"] = {"latitude": device.latitude, "longitude": device.longitude}
            options["permissions"] = ["geolocation"]
        if session:
            options["storage_state"] = storage_state.to_playwright_state(session)
        context = await self._chromium.browser.new_context(proxy={"server": self.gate.proxy_url}, **options)
        context.set_default_timeout(0)  # deadlines are enforced in Python, where a frozen driver cannot delay them
        return context

    async def _open_page(self) -> AttachedPage:
        context = await asyncio.shield(self._context)
        self._services = await self._chromium.crashes.services.list_running()
        # Each document and worker may log only as much as the job will read.
        log_limits = [MAX_LOG_ENTRIES + 1] * 2 if self.key.keeps_console else [_MAX_CONSOLE_ERRORS, 0]
        await context.add_init_script(f"({_QUIET_CONSOLE})({log_limits})")
        context.once("page", lambda page: page.once("crash", self._on_crash))
        return await attach(await context.new_page())

    def _on_crash(self, _: Page) -> None:
        self._has_crashed = True
        self._page.cancel()  # a dead renderer responds to no call


async def _warm_up(blank: AttachedPage) -> AttachedPage:
    await blank.session.send("Runtime.evaluate", {"expression": _WARM_UP})
    return blank


def _create_quiet_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task whose exception asyncio does not log if nobody awaits it."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task

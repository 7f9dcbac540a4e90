"""A fresh context with its gate and one blank page: what a job begins in."""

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

# The browser and the driver each keep what a page logs, whether or not anyone listens.
# The driver's hooks know the script by the function's name, and run it in workers too.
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
# A new renderer loads its fonts, and the code that lays text out, on first use.
_WARM_UP = """
  document.body.innerHTML = ["serif", "sans-serif"]
    .map(font => `<div style="font-family: ${font}"><h1>Aa</h1><table><tr><td style="border: solid">A0</table></div>`);
  document.body.offsetHeight;
  document.body.replaceChildren();
"""


@dataclass(frozen=True)
class ContextKey:
    """All that is fixed about a context once it is open, but for an identity's storage."""

    route: RouteRules
    device: DeviceProfile
    keeps_console: bool

    @classmethod
    def of(cls, order: AttemptSpec) -> Self:
        return cls(order.route, get_effective_device(order), "console" in order.work.diagnostics)


class JobContext:
    """It begins to open at once. Its gate stays closed until a job's permit opens it."""

    def __init__(
        self, chromium: Chromium, kind: ContextKey, session: storage_state.StoredSession | None = None
    ) -> None:
        self.kind = kind
        self.gate = Gate(kind.route, listed_only=chromium.sandbox.listed_only)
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
        if self._has_crashed:  # nothing of a site's has run in it
            raise JobFailed(failures.RENDERER_KILLED)
        return self._page.result()

    def warm_up(self) -> None:
        """Once it is open. A job that takes it meanwhile waits, so the script never meets a site's document."""
        if self._page.done() and not self.is_broken:
            self._page = _create_quiet_task(_warm_up(self._page.result()))

    async def close(self, within_s: float = CLOSE_S, trial: SuspectKill | None = None) -> bool:
        """Says whether the context is known to be gone."""
        closed = False
        self._page.cancel()
        try:
            with contextlib.suppress(PlaywrightError, TimeoutError):
                async with self._chromium.crashes.closing(trial), asyncio.timeout(within_s):
                    await asyncio.wait([self._context])  # one that opens after its job has ended must still be closed
                    if not self._context.exception():
                        await BrowserContext.close(self._context.result())  # a function is given a dummy
                    # Playwright's `close` also returns when the driver has died and left the context open.
                    closed = self._chromium.connected
        finally:
            if closed := closed or self._chromium.dead:
                self._chromium.gates.discard(self.gate)
                await self.gate.close()
        return closed

    async def _open_context(self, session: storage_state.StoredSession | None) -> BrowserContext:
        device = self.kind.device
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
        context.set_default_timeout(0)  # every deadline is kept from outside, where a frozen driver cannot hold it up
        return context

    async def _open_page(self) -> AttachedPage:
        context = await asyncio.shield(self._context)
        self._services = await self._chromium.crashes.services.list_running()
        # Each document and worker may log only as much as the job will read.
        most = [MAX_LOG_ENTRIES + 1] * 2 if self.kind.keeps_console else [_MAX_CONSOLE_ERRORS, 0]
        await context.add_init_script(f"({_QUIET_CONSOLE})({most})")
        context.once("page", lambda page: page.once("crash", self._on_crash))
        return await attach(await context.new_page())

    def _on_crash(self, _: Page) -> None:
        self._has_crashed = True
        self._page.cancel()  # a dead renderer answers no call


async def _warm_up(blank: AttachedPage) -> AttachedPage:
    await blank.session.send("Runtime.evaluate", {"expression": _WARM_UP})
    return blank


def _create_quiet_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """It may fail when nobody waits for it, which asyncio would log."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda it: it.cancelled() or it.exception())
    return task

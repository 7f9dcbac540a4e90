"""Playwright's connection to a job's context, through the relay."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from playwright.async_api import BrowserContext, CDPSession, Dialog, Page, Playwright

from apps.browser import failures
from apps.browser.automation.errors import translate_errors
from apps.browser.cdp import context as cdp
from apps.browser.cdp.connection import CLOSED_MESSAGE
from apps.browser.chromium.playwright_driver import PlaywrightDriver, ping
from apps.browser.page.tab import Tab
from apps.browser.page.tabs import Tabs
from apps.browser.relay.client import ClientOptions, RelayClient
from apps.browser.relay.server import RelayServer
from apps.jobspec.attempt import DeviceProfile


class Window(NamedTuple):
    """One page, as the worker sees it and as Playwright does."""

    tab: Tab
    page: Page
    wait_for_page_events: Callable[[], Awaitable[None]]
    """See `PlaywrightAttachment.wait_for_page_events`."""


class PlaywrightAttachment:
    """Each context has a connection of its own, so Playwright knows of no other job's pages, downloads or traces."""

    context: BrowserContext
    first: Window
    _first_page: Page
    _tabs: Tabs

    def __init__(self, driver: PlaywrightDriver, relay: RelayServer, options: ClientOptions, folder: Path) -> None:
        """Playwright looks for downloads in `folder`, and writes its trace there."""
        self.folder = folder
        self.is_waiting_for_driver = False
        self._driver = driver
        self._relay = relay
        self._options = options
        self._cleanup = contextlib.ExitStack()
        self._playwright: Playwright | None = None
        self._client: RelayClient | None = None
        self._browser_session: CDPSession | None = None
        self._windows: dict[Page, Window] = {}
        self._changes = self._known_changes = 0
        self._round_trip_lock = asyncio.Lock()

    @property
    def is_disconnected(self) -> bool:
        """Return true if the connection has ended, or is about to because the driver is exiting."""
        if not (self._client and self._playwright):
            return False
        return self._client.closed.is_set() or not self._driver.is_running(self._playwright)

    async def connect(self, context: cdp.BrowserContext, proxy_url: str) -> None:
        """Attach to a context that has one blank page. This needs no job, and so can be done in advance."""
        with self._driver.in_use(), translate_errors():
            self.is_waiting_for_driver = True
            self._playwright = await self._driver.get()
            self.is_waiting_for_driver = False
            await context.run_init_script()
            self._client = client = await RelayClient.create(context, self._options)
            self._cleanup.callback(client.close)
            for event in ("framenavigated", "targetclosed"):
                context.on(event, self._on_page_changed)
            url = await self._relay.create_url(client)
            browser = await self._playwright.chromium.connect_over_cdp(
                url, artifacts_dir=self.folder, is_local=True, timeout=0
            )
            # The relay answers with the job's context. As Playwright's default context it could have no options, and
            # `page.request` would not pass the gate.
            self.context = await browser.new_context(**_build_context_options(context.device, proxy_url))
            self.context.set_default_timeout(0)  # deadlines are enforced here, where a frozen driver cannot delay them
            self.context.on("dialog", self._on_dialog)
            async with self.context.expect_page() as shown:
                client.attach_to_existing_targets()
            self._first_page = await shown.value

    def keep_driver(self) -> None:
        """Keep the driver from exiting as idle, until `detach`."""
        self._cleanup.enter_context(self._driver.in_use())

    def start_job(self, tabs: Tabs) -> None:
        """Pair Playwright's pages with the job's tabs, and abort the job if the connection ends."""
        assert self._client
        self._tabs = tabs
        self.first = self._windows[self._first_page] = Window(tabs.first, self._first_page, self.wait_for_page_events)
        self._cleanup.callback(asyncio.create_task(self._abort_on_disconnect(self._client)).cancel)

    def detach(self) -> None:
        """Disconnect, without waiting for Playwright, which may be frozen."""
        self._cleanup.close()

    async def is_lost(self) -> bool:
        return self.is_disconnected or (self._playwright is not None and not await ping(self._playwright))

    @contextlib.contextmanager
    def playwright_answers_dialogs(self) -> Iterator[None]:
        """Let Playwright dismiss the dialogs for which a function has no listener."""
        self.context.remove_listener("dialog", self._on_dialog)
        try:
            yield
        finally:
            self.context.on("dialog", self._on_dialog)

    async def get_window(self, page: Page) -> Window:
        if page not in self._windows:
            session = await self.context.new_cdp_session(page)
            if not (tab := self._tabs.get((await session.send("Target.getTargetInfo"))["targetInfo"]["targetId"])):
                raise failures.BrowserError(CLOSED_MESSAGE)
            self._windows[page] = Window(tab, page, self.wait_for_page_events)
        return self._windows[page]

    async def wait_for_page_events(self) -> None:
        """Wait until Playwright knows of each navigation and closed page that the worker has seen."""
        async with self._round_trip_lock:
            if (changes := self._changes) > self._known_changes:
                await self.round_trip()
                self._known_changes = changes

    async def round_trip(self) -> None:
        """Wait for a response that reaches Playwright after all the events that the browser has sent so far."""
        if self._browser_session:
            await self._browser_session.send("Browser.getVersion")
        elif self.context.browser:
            self._browser_session = await self.context.browser.new_browser_cdp_session()

    def _on_page_changed(self, *_: object) -> None:
        self._changes += 1

    def _on_dialog(self, _: Dialog) -> None:
        """Do nothing. The worker answers dialogs, and without a listener Playwright would dismiss them."""

    async def _abort_on_disconnect(self, client: RelayClient) -> None:
        await client.closed.wait()
        self._tabs.monitor.abort(failures.PLAYWRIGHT_LOST)


def _build_context_options(device: DeviceProfile, proxy_url: str) -> dict[str, Any]:
    """Return what Playwright itself needs to know, for `viewport_size`, its screenshots and its own HTTP requests."""
    return {
        "proxy": {"server": proxy_url},
        "viewport": {"width": device.width, "height": device.height},
        "device_scale_factor": device.scale,
        "is_mobile": device.mobile,
        "has_touch": device.touch,
        "user_agent": device.user_agent or None,
        "color_scheme": "null",  # the relay fills in the profile's
    }

"""The tabs of a job's context, with the monitors and the interceptor that they share."""

from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.page import Page
from apps.browser.page import request_options
from apps.browser.page.http_auth.authenticator import Authenticator
from apps.browser.page.interception import Interceptor
from apps.browser.page.network_monitor import NetworkMonitor
from apps.browser.page.page_monitor import PageMonitor
from apps.browser.page.script_execution import ScriptExecution
from apps.browser.page.tab import Tab
from apps.jobspec.attempt import AttemptSpec


class Tabs:
    """Has a Tab for each open page. A popup's exists before the popup runs, and so misses none of its events."""

    def __init__(self, context: BrowserContext, spec: AttemptSpec, monitor: NetworkMonitor) -> None:
        self.context = context
        self.monitor = monitor
        self.page_monitor = PageMonitor(context, spec, monitor)
        self.interceptor = Interceptor(context)
        self.authenticator = Authenticator(self.interceptor)
        self.script_execution = ScriptExecution(context)
        self._spec = spec
        self._by_page_id: dict[str, Tab] = {}
        self.first = self._add(context.pages[0])
        context.on("page", self._add)

    async def apply_job_options(self) -> None:
        """Start monitoring, and apply the options of the job. Call this before the first navigation to a site."""
        self.monitor.start(self.context)
        await self.page_monitor.start()
        await request_options.apply(self.context, self.interceptor, self._spec, self.monitor)
        await self.authenticator.start(self._spec)
        if media := self._spec.work.media:
            await self.context.set_media_type(media)
        if not self._spec.work.javascript:
            self.script_execution.disable()

    async def open(self) -> Tab:
        page = await self.context.new_page()
        return self._by_page_id[page.id]

    def get(self, page_id: str) -> Tab | None:
        return self._by_page_id.get(page_id)

    def _add(self, page: Page) -> Tab:
        tab = Tab(page, self.context, self._spec.work, self.monitor, self.page_monitor, self.authenticator)
        self._by_page_id[page.id] = tab
        page.session.on("close", lambda: self._by_page_id.pop(page.id))
        return tab

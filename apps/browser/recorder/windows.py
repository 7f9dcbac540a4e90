"""The windows in which a recording's steps run, and the device that each one emulates."""

from dataclasses import replace
from typing import Any

from playwright.async_api import Page

from apps.browser.page.tab import Tab
from apps.jobspec.attempt import AttemptSpec, DeviceProfile, get_effective_device
from apps.jobspec.recording import RecordedViewport


class Windows:
    def __init__(self, tabs: list[Tab], spec: AttemptSpec) -> None:
        self._tabs = tabs
        self._spec = spec
        self._device = get_effective_device(spec)
        self._used = [tabs[0]]
        self._viewports: dict[Tab, RecordedViewport] = {}

    @property
    def current(self) -> Tab:
        return next((tab for tab in reversed(self._used) if not tab.page.is_closed()), self._tabs[0])

    async def close_current(self) -> None:
        tab = self.current
        self._used.remove(tab)
        if tab is not self._tabs[0]:  # the session is read from the first tab
            await tab.page.close()

    async def get_tab(self, page: Page) -> Tab:
        if not (tab := next((tab for tab in self._tabs if tab.page is page), None)):
            self._tabs.append(tab := await Tab.from_popup(page, self._spec, self._tabs[0].monitor))
            if inherited := self._viewports.get(self._tabs[0]):
                await self._emulate(tab, inherited)
        return tab

    def use(self, tab: Tab) -> None:
        self._used = [*(other for other in self._used if other is not tab), tab]

    def get_device(self, tab: Tab) -> DeviceProfile:
        """Return the tab's device. The job's own viewport and scale override the recorded ones."""
        if not (step := self._viewports.get(tab)):
            return self._device
        work = self._spec.work
        size = work.viewport or step
        return replace(self._device, width=size.width, height=size.height, scale=work.scale or step.device_scale_factor)

    async def set_viewport(self, step: RecordedViewport) -> None:
        await self._emulate(self.current, step)

    async def disable_mobile_layout(self) -> None:
        """Switch to the desktop layout. A capture uses that layout, and would clip a page measured as mobile."""
        if (step := self._viewports.get(self.current)) and step.is_mobile:
            await self.set_viewport(step.model_copy(update={"is_mobile": False}))

    async def _emulate(self, tab: Tab, step: RecordedViewport) -> None:
        self._viewports[tab] = step
        metrics: dict[str, Any] = {"mobile": step.is_mobile}
        if step.is_landscape or step.is_mobile:
            kind, angle = ("landscapePrimary", 90) if step.is_landscape else ("portraitPrimary", 0)
            metrics["screenOrientation"] = {"type": kind, "angle": angle}
        await tab.emulate_device(self.get_device(tab), step.has_touch, **metrics)

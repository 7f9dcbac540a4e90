"""The windows in which a recording's steps run, and the device that each one emulates."""

from dataclasses import replace

from playwright.async_api import Page

from apps.browser.automation.attachment import PlaywrightAttachment, Window
from apps.browser.cdp import emulation
from apps.browser.page.tab import Tab
from apps.jobspec.attempt import AttemptSpec, get_effective_device
from apps.jobspec.recording import RecordedViewport


class Windows:
    def __init__(self, playwright: PlaywrightAttachment, windows: list[Window], spec: AttemptSpec) -> None:
        self._playwright = playwright
        self._windows = windows
        self._spec = spec
        self._used = [windows[0]]
        self._viewports: dict[Window, RecordedViewport] = {}

    @property
    def current(self) -> Window:
        return next((window for window in reversed(self._used) if not window.tab.page.is_closed), self._windows[0])

    async def close_current(self) -> None:
        window = self.current
        self._used.remove(window)
        if window is not self._windows[0]:  # the session is read from the first tab
            await window.page.close()

    async def get(self, page: Page) -> Window:
        if (window := await self._playwright.get_window(page)) not in self._windows:
            self._windows.append(window)
            if inherited := self._viewports.get(self._windows[0]):
                await self._emulate(window, inherited)
        return window

    def use(self, window: Window) -> None:
        self._used = [*(other for other in self._used if other is not window), window]

    async def set_viewport(self, step: RecordedViewport) -> None:
        await self._emulate(self.current, step)

    async def disable_mobile_layout(self) -> None:
        """Switch to the desktop layout for the output, unless the profile is mobile too."""
        if (step := self._viewports.get(self.current)) and step.is_mobile and not self._spec.device.mobile:
            await self.set_viewport(step.model_copy(update={"is_mobile": False}))

    async def _emulate(self, window: Window, step: RecordedViewport) -> None:
        """Apply a recorded device. The job's own viewport and scale override the recorded ones."""
        self._viewports[window] = step
        work = self._spec.work
        size, scale = work.viewport or step, work.scale or step.device_scale_factor
        device = replace(get_effective_device(self._spec), width=size.width, height=size.height, scale=scale)
        metrics = emulation.build_metrics(replace(device, mobile=step.is_mobile))
        if step.is_landscape or step.is_mobile:
            kind, angle = ("landscapePrimary", 90) if step.is_landscape else ("portraitPrimary", 0)
            metrics["screenOrientation"] = {"type": kind, "angle": angle}
        window.tab.context.touch.set_enabled(step.has_touch or device.touch)
        await window.tab.page.set_metrics(metrics)


async def restore_device(tab: Tab) -> None:
    """Undo a recording's `setViewport`."""
    tab.context.touch.set_enabled(tab.context.device.touch)
    await tab.page.set_metrics(emulation.build_metrics(tab.context.device))

"""Runs the Python function of a job's class."""

import contextlib

from apps.browser.cdp import emulation
from apps.browser.executors.attached import AttachedExecutor
from apps.browser.steps import python_functions


class FunctionExecutor(AttachedExecutor):
    async def _open(self) -> None:
        """Leave the page blank. A login may have used it."""
        if self.tab.page.main_frame.url != "about:blank":
            await self.tab.goto("about:blank")
            await self.tab.wait_for_load()
        await self._playwright.wait_for_page_events()
        if emulation.get_position(self._job.tabs.context.device):
            # Chromium's grant replaces all earlier ones, and Playwright repeats only those that it has made itself.
            await self._playwright.context.grant_permissions(["geolocation"])

    async def _act(self) -> None:
        self._awaited, self.had_acted = "its function", True
        page_monitor, is_accepted = self._job.tabs.page_monitor, self._work.dialogs == "accept"
        page_monitor.is_function_running = True
        try:
            with contextlib.nullcontext() if is_accepted else self._playwright.playwright_answers_dialogs():
                await python_functions.run_function(self.window.page, self._spec, self._builder, self._job.codes)
        finally:
            page_monitor.is_function_running = False

    async def _capture_output(self) -> None:
        if self._work.output:  # otherwise the function has checked its own pages
            await super()._capture_output()

"""Holds the adjustments of one capture, and restores the page after it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from apps.browser.capture.adjustments.hiding import ElementHider, Marker
from apps.browser.capture.adjustments.overrides import StyleOverrides
from apps.browser.page.tab import Tab

T = TypeVar("T")


class PageAdjuster:
    def __init__(self, tab: Tab, hide: Sequence[str] = (), mark: Marker | None = None) -> None:
        self.overrides = StyleOverrides(tab)
        self.hider = ElementHider(self.overrides, hide, mark)
        self._tab = tab

    async def run(self, capture: Callable[[], Awaitable[T]]) -> T:
        """Run a capture with the job's `hide` applied, and then undo that and whatever the capture has overridden.

        If the page navigates meanwhile, the capture runs again.
        """

        async def attempt() -> T:
            async with self._tab.restore_afterwards(self.overrides.restore):
                await self.hider.hide()
                return await capture()

        return await self._tab.retry_on_navigation(attempt)

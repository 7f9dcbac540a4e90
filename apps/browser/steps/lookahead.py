"""Looks for a step's element before the step begins, while the page loads and settles.

Playwright's first query in a document takes about 20 ms. And once an action has waited a quarter of a second for its
element, Playwright looks for it only twice a second, so an action begins only when its element is there.
"""

import asyncio
import contextlib

from playwright.async_api import Locator, Page

from apps.browser.automation import locators
from apps.browser.automation.attachment import Window
from apps.browser.steps import plain_css
from apps.jobspec import steps
from apps.jobspec.steps import Step

_ACTIONS = (
    steps.PointerStep,
    steps.Fill,
    steps.Select,
    steps.UploadStep,
    steps.Press,
    steps.Hover,
    steps.Scroll,
    steps.Download,
)
# A selector in Playwright's own syntax throws, and is left to Playwright.
_MATCHES_AS_CSS = "selector => { try { return document.querySelector(selector) !== null; } catch { return false; } }"


class Lookahead:
    def __init__(self) -> None:
        self._searched: tuple[Step, Page] | None = None
        self._search: asyncio.Task[None] | None = None

    def start(self, step: Step, window: Window, is_new_document: bool) -> None:
        page = window.page
        if self._is_searching(step, page) or getattr(step, "frame", None):
            return
        selector = getattr(step, "selector", None)
        reads_text = isinstance(step, steps.Extract) or (isinstance(step, steps.Expect) and step.text)
        needs_engine = reads_text and is_new_document and not plain_css.get_selector(step)
        if (isinstance(step, _ACTIONS) and selector) or needs_engine:
            self.cancel()
            self._searched = step, page
            self._search = asyncio.create_task(_search(step, window, selector or ":root", is_new_document))

    async def wait_for_element(self, step: Step, page: Page, target: Locator) -> None:
        """Wait until an action's element has been in the page. Return at once for any other step."""
        if not isinstance(step, _ACTIONS):
            return
        if self._search and self._is_searching(step, page):
            search, self._search = self._search, None  # the next step's search must not cancel this one
            await search
        else:
            await locators.wait_for(target)

    def cancel(self) -> None:
        if self._search:
            self._search.cancel()
        self._searched = self._search = None

    def _is_searching(self, step: Step, page: Page) -> bool:
        return self._searched is not None and self._searched[0] is step and self._searched[1] is page


async def _search(step: Step, window: Window, selector: str, is_new_document: bool) -> None:
    target = window.page.locator(selector)
    with contextlib.suppress(Exception):  # the step itself reports a bad selector, a closed page or a dead driver
        if not isinstance(step, _ACTIONS):
            await target.evaluate_all("() => {}")  # text is read in the page's own world
        elif not is_new_document and await window.tab.call(_MATCHES_AS_CSS, selector):
            return  # one CDP call costs a fraction of a query by Playwright
        elif not await target.count():
            await locators.wait_for(target)

"""Reads the matches of a plain CSS selector in the main frame with one CDP command.

Playwright needs three, and about 20 ms to inject its selector engine into each document. Its selectors also match
inside open shadow roots, so a document that has one is left to it.
"""

import contextlib
from typing import Any

from playwright.async_api import Locator

from apps.browser.capture.adjustments.hiding import needs_playwright
from apps.browser.failures import BrowserError
from apps.browser.page.geometry import Bounds, Element, get_bounds
from apps.browser.page.tab import Tab
from apps.browser.steps.element_conditions import contains_text
from apps.jobspec import steps
from apps.jobspec.steps import Step

# Null means that only Playwright can tell.
_FIND = """selector => {
  try {
    const walker = document.createTreeWalker(document, NodeFilter.SHOW_ELEMENT);
    while (walker.nextNode()) if (walker.currentNode.shadowRoot) return null;
    return [...document.querySelectorAll(selector)];
  } catch { return null; }
}"""
_IS_VISIBLE = """element => {
  const {width, height} = element.getBoundingClientRect();
  return width > 0 && height > 0 && element.checkVisibility({visibilityProperty: true});
}"""
_READ_VISIBLE = f"""(selector, readsText) => {{
  const isVisible = {_IS_VISIBLE};
  const found = ({_FIND})(selector) ?? [];
  if (readsText) return found.filter(isVisible).map(element => element.innerText ?? element.textContent);
  return found.some(isVisible) ? [""] : [];
}}"""


def get_selector(step: Step) -> str | None:
    """Return the step's selector, if it is plain CSS and for the main frame."""
    selector = getattr(step, "selector", None)
    return selector if selector and not getattr(step, "frame", None) and is_plain(selector) else None


def is_plain(selector: str) -> bool:
    """A pseudo-element is left to Playwright, which explains that it cannot match one."""
    return "::" not in selector and not needs_playwright(selector)


async def evaluate_all(tab: Tab, selector: str, fallback: Locator, function: str, argument: Any) -> Any:
    """Do what `fallback.evaluate_all` does."""
    script = f"""([selector, argument]) => {{
      const found = ({_FIND})(selector);
      return found && {{value: ({function})(found, argument)}};
    }}"""
    result = await tab.page.main_frame.evaluate(script, [selector, argument])
    return result.get("value") if result else await fallback.evaluate_all(function, argument)


async def is_already_met(tab: Tab, selector: str, step: steps.WaitFor | steps.Expect) -> bool:
    """Return true if the step asks only for a visible match, perhaps with a text, and there is one now."""
    is_expect = isinstance(step, steps.Expect)
    if step.state not in (None, "visible") or (is_expect and step.get_set_fields("url", "title", "count", "value")):
        return False
    with contextlib.suppress(BrowserError):  # the page has navigated or closed
        texts = await tab.call(_READ_VISIBLE, selector, bool(step.text))
        return any(contains_text(text, step.text or "") for text in texts)
    return False


class PlainCssElement:
    """The first match of a plain CSS selector, as an `Element`. Whatever needs a wait or Playwright uses `fallback`."""

    def __init__(self, tab: Tab, selector: str, fallback: Element) -> None:
        self._frame, self._selector, self._fallback = tab.page.main_frame, selector, fallback

    async def wait_until_attached(self) -> None:
        if not await self._call("() => true"):
            await self._fallback.wait_until_attached()

    async def wait_until_visible(self) -> None:
        if await self._call(_IS_VISIBLE) != {"value": True}:
            await self._fallback.wait_until_visible()

    async def evaluate(self, function: str, argument: Any = None, /) -> Any:
        result = await self._call(function, argument)
        return result.get("value") if result else await self._fallback.evaluate(function, argument)

    async def get_bounds(self) -> Bounds | None:
        match = await self._frame.evaluate_handle(f"selector => ({_FIND})(selector)?.[0] ?? {{}}", self._selector)
        return await get_bounds(match) or await self._fallback.get_bounds()

    async def _call(self, function: str, argument: Any = None) -> dict[str, Any] | None:
        """Return the function's result as `value`, or None if there is no match."""
        script = f"""(selector, argument) => {{
          const match = ({_FIND})(selector)?.[0];
          return match && {{value: ({function})(match, argument) ?? null}};
        }}"""
        result: dict[str, Any] | None = await self._frame.call(script, self._selector, argument)
        return result

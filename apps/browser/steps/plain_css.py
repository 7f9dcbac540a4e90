"""Reads the matches of a plain CSS selector in the main frame with one CDP command.

Playwright needs three, and about 20 ms to inject its selector engine into each document. Its selectors also match
inside open shadow roots, so a document that has one is left to it.
"""

import contextlib
from typing import Any

from playwright.async_api import Locator

from apps.browser.capture.adjustments.hiding import needs_playwright
from apps.browser.failures import BrowserError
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
_READ_VISIBLE = f"""(selector, readsText) => {{
  const isVisible = element => {{
    const {{width, height}} = element.getBoundingClientRect();
    return width > 0 && height > 0 && element.checkVisibility({{visibilityProperty: true}});
  }};
  const found = ({_FIND})(selector) ?? [];
  if (readsText) return found.filter(isVisible).map(element => element.innerText ?? element.textContent);
  return found.some(isVisible) ? [""] : [];
}}"""


def get_selector(step: Step) -> str | None:
    """Return the step's selector, if it is plain CSS and for the main frame."""
    selector = getattr(step, "selector", None)
    return selector if selector and not getattr(step, "frame", None) and not needs_playwright(selector) else None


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

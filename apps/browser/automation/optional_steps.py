"""Waits a limited time for the element of an optional step."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from playwright.async_api import ElementHandle, Frame, Locator

from apps.browser import failures
from apps.browser.automation.errors import suppress_any_if, suppress_any_matching
from apps.browser.page.conditions import NAVIGATION_ERROR, POLL_S
from apps.jobspec import steps
from apps.jobspec.steps import Step

DEFAULT_WAIT_S = 3
RESERVED_S = 5
"""The wait leaves the job this long for its other steps and its output, or half of its time if that is less."""

_SLOW_CHECK_S = 5
# A banner that was dismissed often stays in the page: transparent and unclickable, or fixed beyond the viewport's edge.
_IS_SHOWN = """element => {
  const isOutside = node => {
    const {left, top, right, bottom} = node.getBoundingClientRect();
    return right <= 0 || bottom <= 0 || left >= innerWidth || top >= innerHeight;
  };
  if (getComputedStyle(element).pointerEvents === "none" && !element.checkVisibility({opacityProperty: true}))
    return false;
  for (let node = element; node; node = node.parentElement ?? node.getRootNode().host)
    if (getComputedStyle(node).position === "fixed" && !node.offsetParent)
      return !(isOutside(node) && isOutside(element));
  return true;
}"""
_IS_ANY_SHOWN = f"elements => elements.some({_IS_SHOWN})"
_IS_ANY_FILE_INPUT = "elements => elements.some(element => element.matches('input[type=file]'))"


async def wait_until_present(is_present: Callable[[], Awaitable[bool]], wait_s: float | None, deadline: float) -> bool:
    """Poll for a step's element, and return false if it does not appear. `deadline` is when the job times out."""
    began, wait_s = time.monotonic(), wait_s or DEFAULT_WAIT_S
    left_s = deadline - began
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(min(wait_s + _SLOW_CHECK_S, max(left_s - RESERVED_S, left_s / 2))):
            while True:
                is_last = time.monotonic() >= began + wait_s
                if await is_present():
                    return True
                if is_last:
                    break
                await asyncio.sleep(POLL_S)
    return False


async def is_present(step: Step, frame: Frame) -> bool:
    """Return true if the step's frames and its element are there now. `frame` is the main frame."""
    must_be_shown = _needs_visible_element(step)
    with suppress_any_if(lambda: frame.is_detached()), suppress_any_matching(NAVIGATION_ERROR):
        for selector in getattr(step, "frame", None) or ():
            matches = frame.locator(selector)
            if not (await _has_match(matches, must_be_shown) and (elements := await matches.element_handles())):
                return False
            if not (inner := await elements[0].content_frame()):
                if await elements[0].evaluate("element => 'contentWindow' in element"):
                    return False  # it is being attached or removed
                raise failures.job_failed("step_failed", f"`{selector}` is not a frame.")
            frame = inner
        if selector := getattr(step, "selector", None):
            matches = frame.locator(selector)
            if isinstance(step, steps.UploadStep) and await matches.evaluate_all(_IS_ANY_FILE_INPUT):
                return True
            return await _has_match(matches, must_be_shown)
        if isinstance(step, steps.WaitFor) and step.text:
            return await _has_match(frame.get_by_text(step.text), must_be_shown)
        return True
    return False


async def is_shown(element: ElementHandle) -> bool:
    """Return false for an element that Playwright counts as visible, but that can be neither seen nor clicked."""
    return bool(await element.evaluate(_IS_SHOWN))


def _needs_visible_element(step: Step) -> bool:
    if isinstance(step, steps.Expect) and not step.state:
        return not step.get_set_fields("value", "count")
    if isinstance(step, steps.Expect | steps.WaitFor):
        return step.state in (None, "visible", "hidden")
    return not isinstance(step, steps.Extract | steps.Evaluate)


async def _has_match(matches: Locator, must_be_shown: bool) -> bool:
    return bool(await (matches.filter(visible=True).evaluate_all(_IS_ANY_SHOWN) if must_be_shown else matches.count()))

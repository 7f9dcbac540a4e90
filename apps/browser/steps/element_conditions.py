"""The conditions of the `wait_for` and `expect` steps."""

import asyncio

from playwright.async_api import Frame, Locator

from apps.browser.automation import locators
from apps.browser.automation.errors import suppress_any_matching
from apps.browser.page import conditions
from apps.browser.page.conditions import NAVIGATION_ERROR, POLL_S
from apps.egress.url_parsing import url_matches
from apps.jobspec.steps import Condition, Expect

_QUOTED_CHARACTERS = 20_000
_GET_TEXTS = "elements => elements.map(element => element.innerText ?? element.textContent)"


async def wait_for(frame: Frame, condition: Condition) -> None:
    if not conditions.needs_selector(condition):
        await conditions.wait_for(locators.LocatedFrame(frame), condition)
        return
    matches = frame.locator(condition.selector) if condition.selector else frame.get_by_text(condition.text or "")
    state = condition.state or "visible"
    if state in ("visible", "hidden"):
        # With several matches, "visible" needs one to be visible and "hidden" needs all to be hidden.
        matches = matches.filter(visible=True)
    await locators.wait_for(matches, "attached" if state in ("visible", "attached") else "detached")


class Expectation:
    def __init__(self, step: Expect) -> None:
        self.last_mismatch = "The page did not answer."
        """How the page differed from the expectation at the last check."""
        self._step = step

    async def wait(self, frame: Frame) -> None:
        while True:
            with suppress_any_matching(NAVIGATION_ERROR):
                if not (mismatch := await self.find_mismatch(frame)):
                    return
                self.last_mismatch = mismatch
            await asyncio.sleep(POLL_S)

    async def find_mismatch(self, frame: Frame) -> str | None:
        step = self._step
        if step.url and not url_matches(frame.url, step.url):
            return f"Expected a URL with `{step.url}`, but it is {frame.url}."
        if step.title and not contains_text(title := await frame.title(), step.title):
            return f'Expected a title with "{step.title}", but it is "{title}".'
        if step.selector is None and step.text is None:
            return None
        matches, name = frame.locator(step.selector or ":root"), f"`{step.selector}`" if step.selector else "the page"
        if step.text and not step.get_set_fields("count", "state", "value"):
            # Count only to explain a mismatch. In a new document, counting and reading each cost Playwright 20 ms.
            mismatch = await self._find_text_mismatch(matches, name)
            return mismatch if not mismatch or await matches.count() else f"Expected {name}, but nothing matches."
        count = await matches.count()
        if step.count is not None and count != step.count:
            return f"Expected {step.count} of {name}, but found {count}."
        state = step.state or (None if step.get_set_fields("text", "value", "count") else "visible")
        if not count and (state not in (None, "hidden", "detached") or step.get_set_fields("text", "value")):
            return f"Expected {name}, but nothing matches."
        if state and not await _has_state(matches, state, count):
            return f"Expected {name} to be {state}, but it is not."
        if step.text and (mismatch := await self._find_text_mismatch(matches, name)):
            return mismatch
        if step.value is not None and (value := await matches.first.input_value()) != step.value:
            return f'Expected {name} to have the value "{step.value}", but it has "{value}".'
        return None

    async def _find_text_mismatch(self, matches: Locator, name: str) -> str | None:
        expected = self._step.text or ""
        texts = await (matches.filter(visible=True) if self._step.selector else matches).evaluate_all(_GET_TEXTS)
        if any(contains_text(text, expected) for text in texts):
            return None
        return f'Expected {name} to show "{expected}", but it shows "{" ".join(texts)[:_QUOTED_CHARACTERS]}".'


async def _has_state(matches: Locator, state: str, count: int) -> bool:
    if state in ("attached", "detached"):
        return bool(count) == (state == "attached")
    if state in ("visible", "hidden"):
        return bool(await matches.filter(visible=True).count()) == (state == "visible")
    if state in ("enabled", "disabled"):
        return await matches.first.is_enabled() == (state == "enabled")
    return await matches.first.is_checked() == (state == "checked")


def contains_text(text: str, expected: str) -> bool:
    """Any run of whitespace matches any other."""
    return " ".join(expected.split()) in " ".join(text.split())

"""What the executors that use Playwright have in common: selectors, popups, and running steps in order."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from playwright.async_api import Frame, Locator

from apps.browser import failures
from apps.browser.automation import optional_steps
from apps.browser.automation.attachment import PlaywrightAttachment, Window
from apps.browser.automation.errors import translate_errors
from apps.browser.automation.locators import LocatedElement
from apps.browser.capture.adjustments.adjuster import PageAdjuster
from apps.browser.capture.adjustments.hiding import MARK_MATCHES
from apps.browser.executors.base import PageCheck, RunningJob
from apps.browser.executors.capture import CaptureExecutor
from apps.browser.failures import BrowserError
from apps.browser.page import conditions
from apps.browser.page.geometry import Element
from apps.browser.page.tab import Tab
from apps.browser.steps import element_conditions, plain_css
from apps.core.failures import Failure, JobFailed
from apps.jobspec import steps
from apps.jobspec.outputs import Output, Screenshot, ScreenshotOptions
from apps.jobspec.recording import BaseRecorded, RecordedNavigate, RecordedStep
from apps.jobspec.steps import Condition, Step

_IFRAME_S = 5
_CAPTURING_STEPS = (steps.Extract, steps.Evaluate, steps.ScreenshotStep, steps.PdfStep, steps.Download)


class AttachedExecutor(CaptureExecutor):
    def __init__(
        self,
        job: RunningJob,
        playwright: PlaywrightAttachment,
        window: Window,
        check_page: PageCheck | None = None,
        before_step: Callable[[Step | RecordedStep], Awaitable[None]] | None = None,
    ) -> None:
        """`check_page` is called on the job's first page, and after each step that captures something."""
        super().__init__(job, window.tab)
        self.step_number: int | None = None
        self.had_acted = False
        """A step before the current one may have changed something at the site."""
        self._playwright = playwright
        self._windows = [window]
        self._check_page, self._before_step = check_page, before_step
        self._target: Locator | None = None

    @property
    def window(self) -> Window:
        open_windows = (window for window in reversed(self._windows) if not window.tab.page.is_closed)
        return next(open_windows, self._windows[0])

    @property
    def tab(self) -> Tab:
        return self.window.tab

    @property
    def used_tabs(self) -> list[Tab]:
        return [window.tab for window in self._windows]

    @property
    def awaits_element(self) -> bool:
        """Return true if the current step is still waiting for its element, and so has done nothing yet."""
        step = self._work.all_steps[self.step_number - 1] if self.step_number else None
        return self._target is not None and not isinstance(step, steps.Download)

    async def run(self) -> None:
        with translate_errors():
            await super().run()
            if self._check_page and (self._work.output or self._spec.function):
                await self._check_page(None)

    def add_step_number(self, failure: Failure) -> Failure:
        if self.step_number is None:
            return failure
        step = self._work.all_steps[self.step_number - 1]
        name = step.type if isinstance(step, BaseRecorded) else step.do
        return replace(failure, step=self.step_number, message=f"Step {self.step_number} ({name}): {failure.message}")

    async def _wait_for_first_page(self) -> None:
        await self._wait_for_document(self.tab)
        if self._check_page and (self._spec.bundle or self._work.url):
            await self._check_page(None)

    async def _wait_for(self, condition: Condition) -> None:
        if not conditions.needs_selector(condition):
            await super()._wait_for(condition)
            return
        with translate_errors():
            await self._playwright.wait_for_page_events()
            await element_conditions.wait_for(self.window.page.main_frame, condition)

    async def _act(self) -> None:
        for number, step in enumerate(self._work.all_steps, 1):
            self.step_number = number
            await self._playwright.wait_for_page_events()
            if step.optional and not await self._wait_for_optional_element(step):
                await self._skip(step)
                continue
            if self._before_step:
                await self._before_step(step)
            self._builder.outcome.acted |= step.acts
            timeout_s = self._get_timeout_s(step)
            try:
                async with self._job.timeouts.step(timeout_s):
                    code = "script_error" if isinstance(step, steps.Evaluate) else "step_failed"
                    with failures.fail_as(code), translate_errors():
                        await self._run_step(step)
                        await self._wait_after_step()
            except TimeoutError:
                summary = f"The step took more than {timeout_s:g} s"
                raise JobFailed(await self.build_timeout_failure("step_timeout", summary)) from None
            is_first_page = isinstance(step, steps.Goto | RecordedNavigate) and not self.had_acted
            if self._check_page and (is_first_page or isinstance(step, _CAPTURING_STEPS)):
                await self._check_page(step)
            self.had_acted |= step.acts
        self.step_number = None

    async def _wait_for_optional_element(self, step: Step | RecordedStep) -> bool:
        self._awaited = "the element of an optional step"
        wait_s = (step.timeout or 0) / 1000 if isinstance(step, BaseRecorded) else step.timeout_s
        with failures.fail_as("step_failed"), translate_errors():
            deadline = self._job.timeouts.deadline
            return await optional_steps.wait_until_present(partial(self._is_present, step), wait_s, deadline)

    async def _skip(self, step: Step | RecordedStep) -> None:
        if isinstance(step, steps.Extract | steps.Evaluate) and step.as_:
            self._builder.add_value(step.as_, None)
        await self._wait_after_step()
        if self._check_page and isinstance(step, _CAPTURING_STEPS):  # a lapsed session may be why it is missing
            await self._check_page(None)

    async def _is_present(self, step: Any) -> bool:
        """Return true if the element of a written or a recorded step is there now."""
        raise NotImplementedError

    def _get_timeout_s(self, step: Any) -> float | None:
        raise NotImplementedError

    async def _run_step(self, step: Any) -> None:
        """Run a written or a recorded step, whichever this kind of job has."""
        raise NotImplementedError

    async def _wait_after_step(self) -> None:
        self._awaited, self._target = "the page", None
        tab = self.tab
        try:
            await self._wait_for_document(tab)
        except (BrowserError, JobFailed):
            if not tab.page.is_closed:
                raise
            await self._wait_for_document(self.tab)

    async def _wait_for_document(self, tab: Tab) -> None:
        """Wait for the page before the next step."""
        await tab.wait_for_document()

    async def _capture(self, output: Output) -> None:
        if isinstance(output, Screenshot) and output.selector:
            with translate_errors():
                await self._playwright.wait_for_page_events()
            await self._screenshot_in(self.window.page.main_frame, output, "screenshot", is_output=True)
        else:
            await super()._capture(output)

    async def _screenshot_in(
        self, frame: Frame, options: ScreenshotOptions, name: str, is_output: bool = False
    ) -> None:
        self._target = frame.locator(options.selector) if options.selector else None
        element: Element | None = LocatedElement(self._target, frame) if self._target else None
        # A trace shows only what Playwright does, and on a mobile profile Playwright measures from another origin.
        may_use_cdp = not (frame.parent_frame or "trace" in self._work.diagnostics or self.tab.page.metrics["mobile"])
        if element and options.selector and may_use_cdp and plain_css.is_plain(options.selector):
            element = plain_css.PlainCssElement(self.tab, options.selector, element)
        await self._screenshot(options, element, name, is_output)

    def _build_adjuster(self) -> PageAdjuster:
        return PageAdjuster(self.tab, self._work.hide, self._mark_hidden)

    async def _mark_hidden(self, selector: str) -> None:
        async def mark(frame: Frame) -> None:
            with translate_errors():
                await frame.locator(selector).evaluate_all(MARK_MATCHES)

        async def mark_in_iframe(frame: Frame) -> None:
            async with failures.best_effort(_IFRAME_S):  # it has been removed, or does not respond
                await mark(frame)

        page = self.window.page
        try:
            await mark(page.main_frame)
        except BrowserError as error:
            raise BrowserError(f"`{selector}` in `hide` could not be used: {error.message}") from error
        await asyncio.gather(*(mark_in_iframe(frame) for frame in page.frames if frame.parent_frame and frame.url))

    async def _describe_obstacle(self) -> str:
        if not self._target:
            return ""
        with translate_errors():
            if not await self._target.count():
                return " Nothing matches it."
            if not await self._target.first.is_visible():
                return " It is not visible."
            if await self._target.first.is_disabled():
                return " It is disabled."
        return " It is covered or moving, or lacks what the step needs."

"""Runs a job's `steps`. It also serves a capture without steps that needs a selector."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from functools import cached_property, partial

from playwright.async_api import ElementHandle, Frame, Locator

from apps.browser import failures
from apps.browser.automation import code_fields, locators, optional_steps, pointer, uploads
from apps.browser.automation.errors import suppress_any_if, suppress_any_matching
from apps.browser.capture.secret_masking import MARK_FIELD
from apps.browser.executors.attached import AttachedExecutor
from apps.browser.page import conditions, evaluation, scrolling
from apps.browser.page.tab import Tab
from apps.browser.steps import downloads, element_conditions, plain_css
from apps.browser.steps.lookahead import Lookahead
from apps.core.failures import ErrorKind, Failure
from apps.jobspec import steps
from apps.jobspec.recording import RecordedStep
from apps.jobspec.steps import Step

EXPECT_S = 5

_MAY_CLOSE_WINDOW = (steps.PointerStep, steps.Press, steps.UploadStep)
_CDP_NAVIGATED = ("Execution context was destroyed.", "Inspected target navigated or closed")
_NAVIGATED = "Execution context was destroyed, most likely because of a navigation."


class StepsExecutor(AttachedExecutor):
    _expectation: element_conditions.Expectation | None = None

    @cached_property
    def _lookahead(self) -> Lookahead:
        return Lookahead()

    @cached_property
    def _script_runner(self) -> evaluation.ScriptRunner:
        return evaluation.ScriptRunner()

    async def run(self) -> None:
        page = self.window.page
        page.on("framenavigated", self._on_navigated)
        try:
            await super().run()
        finally:
            page.remove_listener("framenavigated", self._on_navigated)
            self._lookahead.cancel()

    async def build_timeout_failure(self, code: str, summary: str) -> Failure:
        if self._expectation and not self.tab.failure():
            return Failure(ErrorKind.APPLICATION, "expectation_failed", self._expectation.last_mismatch)
        return await super().build_timeout_failure(code, summary)

    def _get_timeout_s(self, step: Step) -> float | None:
        return step.timeout_s or (EXPECT_S if isinstance(step, steps.Expect) else None)

    async def _is_present(self, step: Step) -> bool:
        return await optional_steps.is_present(step, self.window.page.main_frame)

    async def _skip(self, step: Step | RecordedStep) -> None:
        self._lookahead.cancel()
        await super()._skip(step)

    async def _run_step(self, step: Step) -> None:
        page = self.tab.page
        if isinstance(step, steps.Extract) and self._is_page_untouched():
            await self._wait_for_content()
        # A window may close itself in response to a click, before the click has returned.
        with suppress_any_if(lambda: page.is_closed and isinstance(step, _MAY_CLOSE_WINDOW)):
            frame = await self._find_frame(step)
            if selector := getattr(step, "selector", None):
                self._awaited, self._target = f"`{selector}`", frame.locator(selector)
                await self._lookahead.wait_for_element(step, frame.page, self._target)
            await self._dispatch(step, frame, self._target or frame.locator(":root"))

    def _is_page_untouched(self) -> bool:
        """Return true if the page has just been opened. After a wait or an action, what to read may be short-lived."""
        step = self._get_previous_step()
        return isinstance(step, steps.Goto) if step else not self._work.wait_for

    def _has_just_waited(self) -> bool:
        step = self._get_previous_step()
        return isinstance(step, steps.WaitFor | steps.Expect) and bool(step.selector or step.text)

    def _get_previous_step(self) -> Step | None:
        finished = self._work.steps[: self.step_number - 1] if self.step_number else self._work.steps
        return finished[-1] if finished else None

    async def _wait_for_document(self, tab: Tab) -> None:
        await tab.wait_for_load()
        self._look_ahead(is_new_document=False)
        await tab.wait_for_document()

    def _on_navigated(self, frame: Frame) -> None:
        if frame is self.window.page.main_frame:
            self._look_ahead(is_new_document=True)

    def _look_ahead(self, is_new_document: bool) -> None:
        for step in self._work.steps[self.step_number or 0 :][:1]:
            self._lookahead.start(step, self.window, is_new_document)

    async def _dispatch(self, step: Step, frame: Frame, target: Locator) -> None:
        default_name = f"step-{self.step_number}"
        match step:
            case steps.Goto():
                await self.tab.goto(step.url, step.wait_until)
            case steps.Click() | steps.Tap() if step.popup:
                await self._open_popup(step, frame, target)
            case steps.Click() | steps.Tap():
                await self._click_or_tap(step, frame, target)
            case steps.Fill(totp=str(name)):
                await code_fields.fill(target, self._job.codes, name)
            case steps.Fill():
                if self._work.secret_names:
                    await target.evaluate(MARK_FIELD, bool(step.secret))
                await target.fill(self._spec.secrets[step.secret] if step.secret else step.value or "")
            case steps.Select():
                await target.select_option(value=step.value, label=step.label, index=step.index)
            case steps.UploadStep():
                await self._upload(step, frame, target)
            case steps.Press():
                await (target if step.selector else self.window.page.keyboard).press(step.key)
            case steps.Hover():
                await pointer.hover(target, frame)
            case steps.Scroll() if step.get_set_fields("to", "x", "y"):
                await scrolling.scroll(locators.LocatedElement(target, frame), step)
            case steps.Scroll():
                await target.first.scroll_into_view_if_needed()
            case steps.WaitFor():
                self._awaited, self._target = conditions.describe_condition(step), None
                if not await self._is_already_met(step):
                    await element_conditions.wait_for(frame, step)
            case steps.Expect():
                self._expectation = element_conditions.Expectation(step)
                if not await self._is_already_met(step):
                    await self._expectation.wait(frame)
                self._expectation = None
            case steps.Evaluate():
                await self._evaluate(step, frame)
            case steps.Extract():
                await self._extract(step, target)
            case steps.ScreenshotStep():
                await self._screenshot_in(frame, step, step.name or default_name)
            case steps.PdfStep():
                await self._pdf(step, step.name or default_name)
            case steps.Download():
                click = partial(self._click_to_download, frame, target) if step.selector else None
                self._awaited = self._awaited if click else "the download"
                await downloads.DownloadStep(self._job.tabs, self.tab, self._spec, self._builder).run(
                    step, frame, click
                )

    async def _find_frame(self, step: Step) -> Frame:
        frame = self.window.page.main_frame
        self._awaited = "the page"
        for selector in getattr(step, "frame", None) or ():
            self._awaited, self._target = f"the frame `{selector}`", frame.locator(selector)
            await locators.wait_for(self._target)
            if not (inner := await (await self._target.element_handle()).content_frame()):
                raise failures.job_failed("step_failed", f"`{selector}` is not a frame.")
            frame, self._target = inner, None
        return frame

    def _get_plain_selector(self, step: Step) -> str | None:
        """Return the step's selector if it needs no Playwright. A trace shows only what Playwright does."""
        return None if "trace" in self._work.diagnostics else plain_css.get_selector(step)

    async def _is_already_met(self, step: steps.WaitFor | steps.Expect) -> bool:
        selector = self._get_plain_selector(step)
        return selector is not None and await plain_css.is_already_met(self.tab, selector, step)

    async def _evaluate(self, step: steps.Evaluate, frame: Frame) -> None:
        """Run a script over CDP, which is faster, unless it needs Playwright for its frame, its size or the trace."""
        self._awaited, arg = "the script to finish", json.dumps(step.arg)
        if step.frame or len(arg) + len(step.script) > locators.PART_CHARACTERS or "trace" in self._work.diagnostics:
            await evaluation.evaluate(frame, step, await locators.send_text(frame, arg), self._builder)
            return
        with _explain_navigation():
            await self._script_runner.evaluate(self.tab.page.main_frame, step, arg, self._builder)

    async def _extract(self, step: steps.Extract, target: Locator) -> None:
        selector = self._get_plain_selector(step)
        evaluate_all = partial(plain_css.evaluate_all, self.tab, selector, target) if selector else target.evaluate_all
        while True:
            # Like Playwright's own wait for an element, this continues in the document that replaces the current one.
            retried = contextlib.nullcontext() if step.all else suppress_any_matching(conditions.NAVIGATION_ERROR)
            with retried, _explain_navigation():
                if await evaluation.extract(evaluate_all, step, self._builder):
                    return
            await locators.wait_for(target)

    async def _click_or_tap(self, step: steps.PointerStep, frame: Frame, target: Locator) -> None:
        options = step.model_dump(include={"button", "click_count", "modifiers", "position", "force"})
        if isinstance(step, steps.Tap):
            await pointer.tap(self.tab.session, await pointer.wait_for_point(target, frame, **options))
            await pointer.wait_until_handled(frame)
        else:
            await pointer.click(target, frame, **options)

    async def _open_popup(self, step: steps.PointerStep, frame: Frame, target: Locator) -> None:
        async with self._playwright.context.expect_page() as opened:
            await self._click_or_tap(step, frame, target)
            self._awaited, self._target = "a window to open", None
        self._windows.append(await self._playwright.get_window(await opened.value))

    async def _upload(self, step: steps.UploadStep, frame: Frame, target: Locator) -> None:
        file_input: Locator | ElementHandle = target
        if await target.evaluate(uploads.IS_FILE_INPUT):
            self._awaited, self._target = f"`{step.selector}` to be enabled", None
            while not await target.is_enabled():
                await asyncio.sleep(conditions.POLL_S)
        else:
            async with uploads.replace_file_picker(frame), frame.page.expect_file_chooser() as opened:
                await pointer.click(target, frame)
                self._awaited, self._target = f"a file chooser to open after the click on `{step.selector}`", None
            file_input = (await opened.value).element
        self._awaited, self._target = "the page to take the files", None
        await uploads.set_files(file_input, frame, step.files, self._spec.uploads)

    async def _click_to_download(self, frame: Frame, target: Locator) -> None:
        await pointer.click(target, frame)
        self._awaited, self._target = "the download", None


@contextlib.contextmanager
def _explain_navigation() -> Iterator[None]:
    """Report a navigation during a CDP command in the words that Playwright uses."""
    try:
        yield
    except failures.BrowserError as error:
        if error.message in _CDP_NAVIGATED:
            raise failures.BrowserError(_NAVIGATED) from error
        raise

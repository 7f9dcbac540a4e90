"""Runs one job in its context: opens the first page, runs the steps and captures the output."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial

from playwright.async_api import Error as PlaywrightError
from playwright.async_api import Frame, Locator

from apps.browser import failures
from apps.browser.capture import pdf, secret_masking
from apps.browser.capture.screenshot import Screenshotter
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page import evaluation, scrolling
from apps.browser.page.asset_server import ORIGIN
from apps.browser.page.tab import Tab
from apps.browser.recorder.replay import Replay
from apps.browser.steps import conditions, downloads, python_functions
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.jobspec import steps
from apps.jobspec.attempt import AttemptSpec, get_effective_device
from apps.jobspec.outputs import Pdf, PdfOptions, Screenshot, ScreenshotOptions
from apps.jobspec.recording import BaseRecorded, RecordedNavigate, RecordedStep
from apps.jobspec.steps import Step

EXPECT_S = 5
PageCheck = Callable[[Tab, Step | RecordedStep | None], Awaitable[None]]

_DIAGNOSIS_S = 4
_CAPTURING_STEPS = (steps.Extract, steps.Evaluate, steps.ScreenshotStep, steps.PdfStep, steps.Download)
# The bytes are UTF-8 whatever the page's were, and a saved file has no header to say so.
_GET_HTML = r"""room => {
  const doctype = document.doctype ? new XMLSerializer().serializeToString(document.doctype) : "";
  let html = document.documentElement?.outerHTML ?? "";
  if (html.length > room) return html.length;
  const declared = [...document.querySelectorAll("meta[charset], meta[http-equiv=content-type i][content*=charset i]")];
  for (const meta of declared) {
    const right = meta.cloneNode(), name = meta.hasAttribute("charset") ? "charset" : "content";
    if (/utf-8/i.test(meta.getAttribute(name))) continue;
    right.setAttribute(name, name === "charset" ? "utf-8" : "text/html; charset=utf-8");
    html = html.replaceAll(meta.outerHTML, () => right.outerHTML);
  }
  if (!declared.length && document.head && !(document instanceof XMLDocument) && /[^\0-\x7f]/.test(html)) {
    const head = document.head.cloneNode().outerHTML.slice(0, -"</head>".length);
    html = html.replace(head, () => `${head}<meta charset="utf-8">`);
  }
  return (doctype + html).toWellFormed();
}"""


class StepRunner:
    def __init__(
        self,
        tab: Tab,
        spec: AttemptSpec,
        builder: OutcomeBuilder,
        check_page: PageCheck | None = None,
        before_step: Callable[[Step | RecordedStep], Awaitable[None]] | None = None,
    ) -> None:
        """`check_page` is called on the job's first page, and after each step that captures something."""
        self.tabs = [tab]
        """The job's first page, and each popup that it continued in."""
        self.step_number: int | None = None
        self.had_acted = False
        """A step before the current one may have changed something at the site."""
        self._check_page, self._before_step = check_page, before_step
        self._spec = spec
        self._work = spec.work
        self._builder = builder
        self._awaited = "the page"
        self._target: Locator | None = None
        self._expectation: conditions.Expectation | None = None
        self._replay = Replay(spec.work.recording, self.tabs, spec) if spec.work.recording else None

    @property
    def screenshotter(self) -> Screenshotter:
        device = self._replay.windows.get_device(self.tab) if self._replay else get_effective_device(self._spec)
        return Screenshotter(device, self._builder)

    @property
    def tab(self) -> Tab:
        if self._replay:
            return self._replay.windows.current
        return next((tab for tab in reversed(self.tabs) if not tab.page.is_closed()), self.tabs[0])

    @property
    def awaits_element(self) -> bool:
        """Return true if the current step is still waiting for its element, and so has done nothing yet."""
        step = self._work.all_steps[self.step_number - 1] if self.step_number else None
        return self._target is not None and not isinstance(step, steps.Download)

    async def open(self) -> None:
        work = self._work
        if self._spec.function:
            return
        if url := ORIGIN if self._spec.bundle else work.url:
            await self.tab.goto(url)
        if work.all_steps or work.wait_for or not work.output or self._check_page:
            await self.tab.settle()
        else:
            await self.tab.wait_for_load()
        if self._check_page and url:
            await self._check_page(self.tab, None)
        if work.wait_for:
            self._awaited = conditions.describe_condition(work.wait_for)
            with _as_failure("wait_failed"):
                await conditions.wait_for(self.tab.page.main_frame, work.wait_for)

    async def run_steps(self) -> None:
        if self._spec.function:
            self._awaited, self.had_acted = "its function", True
            await python_functions.run_function(self.tab.page, self._spec, self._builder)
        for number, step in enumerate(self._work.all_steps, 1):
            self.step_number = number
            if self._before_step:
                await self._before_step(step)
            self._builder.outcome.acted |= step.acts
            timeout_s = self._get_timeout_s(step)
            try:
                async with asyncio.timeout(timeout_s):
                    with _as_failure("script_error" if isinstance(step, steps.Evaluate) else "step_failed"):
                        await self._run_and_settle(number, step)
            except TimeoutError:
                summary = f"The step took more than {timeout_s:g} s"
                raise JobFailed(await self.build_timeout_failure("step_timeout", summary)) from None
            self._target = self._expectation = None
            self.had_acted |= step.acts
            is_first_page = isinstance(step, steps.Goto | RecordedNavigate) and not self.had_acted
            if self._check_page and (is_first_page or isinstance(step, _CAPTURING_STEPS)):
                await self._check_page(self.tab, step)
        self.step_number = None

    def _get_timeout_s(self, step: Step | RecordedStep) -> float | None:
        if isinstance(step, BaseRecorded):
            return self._replay.get_timeout_s(step) if self._replay else None
        return step.timeout_s or (EXPECT_S if isinstance(step, steps.Expect) else None)

    async def capture_output(self) -> None:
        if output := self._work.output:
            with _as_failure("capture_failed"):
                if self._replay:
                    await self._replay.windows.disable_mobile_layout()
                if isinstance(output, Screenshot):
                    await self._screenshot(output, self.tab.page.main_frame, "screenshot", is_output=True)
                elif isinstance(output, Pdf):
                    await self._pdf(output, "page", is_output=True)
                else:
                    await self._content()
        elif not self._spec.function:  # a function checks its own pages
            await self.tab.settle()
        if self._check_page and (output or self._spec.function):
            await self._check_page(self.tab, None)

    async def build_timeout_failure(self, code: str, summary: str) -> Failure:
        """Explain a timeout. If the page has become an error page meanwhile, that is the cause."""
        if failure := self.tab.failure():
            return failure
        if self._expectation:
            return Failure(ErrorKind.APPLICATION, "expectation_failed", self._expectation.last_mismatch)
        awaited = (self._replay and self._replay.awaited) or self._awaited
        cause = self.tab.describe_delay() or f"It was waiting for {awaited}.{await self._describe_obstacle()}"
        return Failure(ErrorKind.TIMEOUT, code, f"{summary}. {cause}")

    def add_step_number(self, failure: Failure) -> Failure:
        if self.step_number is None:
            return failure
        step = self._work.all_steps[self.step_number - 1]
        name = step.type if isinstance(step, BaseRecorded) else step.do
        return replace(failure, step=self.step_number, message=f"Step {self.step_number} ({name}): {failure.message}")

    async def _describe_obstacle(self) -> str:
        try:
            async with asyncio.timeout(_DIAGNOSIS_S):
                await self.tab.session.send("Runtime.evaluate", {"expression": "0"})
                if not self._target:
                    return ""
                if not await self._target.count():
                    return " Nothing matches it."
                if not await self._target.first.is_visible():
                    return " It is not visible."
                if await self._target.first.is_disabled():
                    return " It is disabled."
                return " It is covered or moving, or lacks what the step needs."
        except TimeoutError:
            return " The page does not respond: one of its scripts may be in an endless loop."
        except PlaywrightError:
            return ""

    async def _run_and_settle(self, number: int, step: Step | RecordedStep) -> None:
        tab = self.tab
        # A window may close itself in response to a click, before the click has returned.
        with failures.suppress_if(lambda: tab.page.is_closed() and isinstance(step, steps.Click | steps.Press)):
            if not isinstance(step, BaseRecorded):
                await self._run_step(step)
            elif self._replay:
                await self._replay.run_step(number, step)
        self._awaited, self._target, self._expectation = "the page", None, None
        tab = self.tab
        try:
            await tab.settle()
        except (PlaywrightError, JobFailed):
            if not tab.page.is_closed():
                raise
            await self.tab.settle()

    async def _run_step(self, step: Step) -> None:
        tab, builder, default_name = self.tab, self._builder, f"step-{self.step_number}"
        frame = await self._find_frame(step)
        if selector := getattr(step, "selector", None):
            self._awaited, self._target = f"`{selector}`", frame.locator(selector)
        target = self._target or frame.locator(":root")
        match step:
            case steps.Goto():
                await tab.goto(step.url, step.wait_until)
            case steps.Click():
                await self._click(step, target)
            case steps.Fill(secret=str(name)):
                await secret_masking.mark_field(target, is_secret=True)
                await target.fill(self._spec.secrets[name])
            case steps.Fill():
                if self._work.secret_names:
                    await secret_masking.mark_field(target, is_secret=False)
                await target.fill(step.value or "")
            case steps.Select():
                await target.select_option(value=step.value, label=step.label, index=step.index)
            case steps.Press():
                await (target if step.selector else tab.page.keyboard).press(step.key)
            case steps.Hover():
                await target.hover()
            case steps.Scroll() if step.get_set_fields("to", "x", "y"):
                await scrolling.scroll(target.first, step)
            case steps.Scroll():
                await target.first.scroll_into_view_if_needed()
            case steps.WaitFor():
                self._awaited, self._target = conditions.describe_condition(step), None
                await conditions.wait_for(frame, step)
            case steps.Expect():
                self._expectation = conditions.Expectation(step)
                await self._expectation.wait(frame)
            case steps.Evaluate():
                self._awaited = "the script to finish"
                await evaluation.evaluate(frame, step, builder)
            case steps.Extract():
                await evaluation.extract(target, step, builder)
            case steps.ScreenshotStep():
                await self._screenshot(step, frame, step.name or default_name)
            case steps.PdfStep():
                await self._pdf(step, step.name or default_name)
            case steps.Download():
                start = partial(self._start_download, target) if step.selector else None
                self._awaited = self._awaited if start else "the download"
                await downloads.save_download(tab, frame, start, step, self._spec, builder)

    async def _find_frame(self, step: Step) -> Frame:
        frame = self.tab.page.main_frame
        self._awaited = "the page"
        for selector in getattr(step, "frame", None) or ():
            self._awaited, self._target = f"the frame `{selector}`", frame.locator(selector)
            if not (inner := await (await self._target.element_handle()).content_frame()):
                raise failures.job_failed("step_failed", f"`{selector}` is not a frame.")
            frame, self._target = inner, None
        return frame

    async def _click(self, step: steps.Click, target: Locator) -> None:
        options = step.model_dump(include={"button", "click_count", "modifiers", "position", "force"})
        if not step.popup:
            await target.click(**options)
            return
        async with self.tab.page.context.expect_page() as opened:
            await target.click(**options)
            self._awaited, self._target = "a window to open", None
        self.tabs.append(await Tab.from_popup(await opened.value, self._spec, self.tab.monitor))

    async def _start_download(self, target: Locator) -> None:
        await target.click()
        self._awaited, self._target = "the download", None

    async def _screenshot(self, options: ScreenshotOptions, frame: Frame, name: str, is_output: bool = False) -> None:
        self._target = frame.locator(options.selector).first if options.selector else None
        self._awaited = f"`{options.selector}`" if options.selector else "the page and its images to be drawn"
        data = await self.tab.retry_on_navigation(partial(self.screenshotter.take, self.tab, options, self._target))
        name = _with_suffix(name, *((".png",) if options.format == "png" else (".jpg", ".jpeg")))
        self._builder.add_capture(name, f"image/{options.format}", data, is_output)

    async def _pdf(self, options: PdfOptions, name: str, is_output: bool = False) -> None:
        self._awaited = "the page and its images to be printed"
        await self.tab.settle()
        data = await self.tab.retry_on_navigation(partial(pdf.print_page, self.tab, options, self._spec, self._builder))
        self._builder.add_capture(_with_suffix(name, ".pdf"), "application/pdf", data, is_output)

    async def _content(self) -> None:
        self._awaited = "the page"
        await self.tab.settle()
        html = await self.tab.retry_on_navigation(partial(self.tab.call, _GET_HTML, self._builder.artifact_bytes_left))
        if isinstance(html, int):
            self._builder.check_artifact_size(html)
        data = self._builder.redact_and_warn(html, "the content").encode()
        self._builder.add_capture("page.html", "text/html; charset=utf-8", data, is_output=True)


def _with_suffix(name: str, *suffixes: str) -> str:
    return name if name.lower().endswith(suffixes) else name + suffixes[0]


@contextlib.contextmanager
def _as_failure(code: str) -> Iterator[None]:
    try:
        yield
    except PlaywrightError as error:
        raise failures.job_failed(code, failures.get_error_message(error)) from error

"""Opens a page and captures it, on CDP alone. The other executors add their work between the two."""

import asyncio
from functools import partial

from apps.browser import failures
from apps.browser.capture.adjustments.adjuster import PageAdjuster
from apps.browser.capture.content.reader import ARTIFACTS, read_content
from apps.browser.capture.pdf.printing import print_page
from apps.browser.capture.render_wait import RenderWaiter
from apps.browser.capture.screenshot import Screenshotter
from apps.browser.cdp import javascript
from apps.browser.executors.base import RunningJob
from apps.browser.failures import BrowserError
from apps.browser.page import conditions
from apps.browser.page.asset_server import ORIGIN
from apps.browser.page.geometry import Element
from apps.browser.page.tab import Tab
from apps.browser.settling.waiter import CaptureOptions
from apps.core.failures import ErrorKind, Failure
from apps.jobspec.outputs import Animations, Content, Output, Pdf, PdfOptions, Screenshot, ScreenshotOptions
from apps.jobspec.steps import Condition

_DIAGNOSIS_S = 4


class CaptureExecutor:
    def __init__(self, job: RunningJob, tab: Tab) -> None:
        self._job = job
        self._spec, self._work, self._builder = job.spec, job.spec.work, job.builder
        self._first_tab = tab
        self._awaited = "the page"

    @property
    def tab(self) -> Tab:
        return self._first_tab

    @property
    def used_tabs(self) -> list[Tab]:
        return [self._first_tab]

    async def run(self) -> None:
        with self._builder.timed("navigation"):
            await self._open()
        with self._builder.timed("work"):
            await self._act()
            await self._capture_output()

    async def build_timeout_failure(self, code: str, summary: str) -> Failure:
        """Explain a timeout. If the page has become an error page meanwhile, that is the cause."""
        if failure := self.tab.failure():
            return failure
        if self._job.codes.is_waiting:
            return Failure(ErrorKind.TIMEOUT, code, f"{summary}. It was waiting for the next one-time code.")
        cause = self.tab.describe_delay() or f"It was waiting for {self._describe_awaited()}.{await self._diagnose()}"
        return Failure(ErrorKind.TIMEOUT, code, f"{summary}. {cause}")

    def add_step_number(self, failure: Failure) -> Failure:
        return failure

    def classify_failure(self, failure: Failure) -> Failure:
        return failure

    async def _open(self) -> None:
        if url := ORIGIN if self._spec.bundle else self._work.url:
            await self.tab.goto(url)
        await self._wait_for_first_page()
        if condition := self._work.wait_for:
            self._awaited = conditions.describe_condition(condition)
            with failures.fail_as("wait_failed"):
                await self._wait_for(condition)

    async def _wait_for_first_page(self) -> None:
        # A capture checks the page by itself, and overlaps with the wait for a late redirect.
        await (self.tab.wait_for_document() if self._work.wait_for else self.tab.wait_for_load())

    async def _wait_for(self, condition: Condition) -> None:
        await conditions.wait_for(self.tab.page.main_frame, condition)

    async def _act(self) -> None:
        """Do what comes between opening the page and capturing it."""

    async def _capture_output(self) -> None:
        if not (output := self._work.output):
            await self.tab.wait_for_document()
            return
        with failures.fail_as("capture_failed"):
            await self._capture(output)

    async def _capture(self, output: Output) -> None:
        if isinstance(output, Screenshot):
            await self._screenshot(output, None, "screenshot", is_output=True)
        elif isinstance(output, Pdf):
            await self._pdf(output, "page", is_output=True)
        else:
            await self._content(output)

    async def _screenshot(
        self, options: ScreenshotOptions, element: Element | None, name: str, is_output: bool = False
    ) -> None:
        self._awaited = f"`{options.selector}`" if element else "the page and its images to be drawn"
        self._begin_capture(options.animations, is_output)
        adjuster = self._build_adjuster()
        data = await adjuster.run(partial(Screenshotter(self.tab, self._builder, adjuster).take, options, element))
        name = _with_suffix(name, *((".jpg", ".jpeg") if options.format == "jpeg" else (f".{options.format}",)))
        self._builder.add_capture(name, f"image/{options.format}", data, is_output)

    async def _pdf(self, options: PdfOptions, name: str, is_output: bool = False) -> None:
        self._awaited = "the page and its images to be printed"
        self._begin_capture(options.animations, is_output)
        adjuster = self._build_adjuster()
        must_restore = not is_output or self._spec.login is not None  # a login is checked after the output
        print_once = partial(print_page, self.tab, options, self._spec, self._builder, adjuster, must_restore)
        data = await adjuster.run(print_once)
        self._builder.add_capture(_with_suffix(name, ".pdf"), "application/pdf", data, is_output)

    async def _content(self, options: Content) -> None:
        self._awaited = "the page"
        await self._wait_for_content(is_output=True)
        data = await read_content(self.tab, options, self._builder, self._build_adjuster())
        self._builder.add_capture(*ARTIFACTS[options.format], data, is_output=True)

    async def _wait_for_content(self, is_output: bool = False) -> None:
        self._begin_capture("disabled", is_output)
        await self.tab.retry_on_navigation(lambda: RenderWaiter(self.tab, "disabled").wait_for_content())

    def _begin_capture(self, animations: Animations, is_output: bool) -> None:
        deadline = self._job.timeouts.deadline
        options = CaptureOptions(deadline, animations == "disabled", is_output, self._has_just_waited())
        self.tab.settling.begin_capture(options)

    def _has_just_waited(self) -> bool:
        """Return true if the step before this capture waited for an element or a text."""
        return False

    def _build_adjuster(self) -> PageAdjuster:
        return PageAdjuster(self.tab, self._work.hide)

    def _describe_awaited(self) -> str:
        return self._awaited

    async def _diagnose(self) -> str:
        try:
            async with asyncio.timeout(_DIAGNOSIS_S):
                await self.tab.session.send(*javascript.PING)
                return await self._describe_obstacle()
        except TimeoutError:
            return " The page does not respond: one of its scripts may be in an endless loop."
        except BrowserError:
            return ""

    async def _describe_obstacle(self) -> str:
        """Say why the job cannot go on, although its page responds."""
        return ""


def _with_suffix(name: str, *suffixes: str) -> str:
    return name if name.lower().endswith(suffixes) else name + suffixes[0]

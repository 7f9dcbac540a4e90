"""Runs the steps of a recording."""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import TypeVar

from playwright.async_api import ElementHandle, Frame, Page
from playwright.async_api import Error as PlaywrightError

from apps.browser import failures
from apps.browser.automation import optional_steps, pointer, uploads
from apps.browser.automation.attachment import PlaywrightAttachment, Window
from apps.browser.automation.errors import suppress_any_if, suppress_any_matching
from apps.browser.capture.secret_masking import MARK_FIELD
from apps.browser.failures import BrowserError
from apps.browser.one_time_codes import OneTimeCodes
from apps.browser.page.evaluation import is_truthy
from apps.browser.page.tab import Tab
from apps.browser.recorder import element_search, scripts, target_frames
from apps.browser.recorder.input_actions import InputActions, find_unreleased_modifiers
from apps.browser.recorder.windows import Windows
from apps.core.failures import JobFailed
from apps.jobspec import recording as recorded
from apps.jobspec.attempt import AttemptSpec
from apps.jobspec.recording import BLANK, MAIN, RecordedStep, Recording
from apps.jobspec.recording_redaction import HIDDEN, TypedText, strip_query

T = TypeVar("T")

_POLL_S = 0.05
_WINDOW_S = 3
_SHOWN_CHARACTERS = 80
_TARGET_GONE_ERROR = re.compile(
    "context was destroyed|Cannot find context|not attached|detached|navigati|has been closed"
    "|Could not find (object|node)|No (node|frame)|does not belong to the document|Frame with the given",
    re.I,
)
_ELEMENT_REPLACED_ERROR = "not attached to the DOM"


class Replay:
    def __init__(
        self,
        recording: Recording,
        playwright: PlaywrightAttachment,
        windows: list[Window],
        spec: AttemptSpec,
        codes: OneTimeCodes,
    ) -> None:
        """`windows` has the job's first window. Each popup that the recording uses is added to it."""
        self.windows = Windows(playwright, windows, spec)
        self.awaited: str | None = None
        """What the step is waiting for, if that is more than the page."""
        self._recording = recording
        self._spec = spec
        self._codes = codes
        self._code = ""
        """The last one-time code, whose digits may go into a field each."""
        self._input = InputActions()
        self._targets = target_frames.TargetFrames(windows[0], recording.steps)
        self._never_released = find_unreleased_modifiers(recording.steps)
        self._monitor = windows[0].tab.monitor
        self._step_label = ""
        self._began = self._last_began = time.monotonic()
        self._navigated: set[Frame] = set()
        self._listen(windows[0].page)
        playwright.context.on("page", self._listen)

    @cached_property
    def typed(self) -> TypedText:
        return TypedText.from_recordings(self._recording.to_stored_json())

    def get_timeout_s(self, step: RecordedStep) -> float | None:
        return (step.timeout or self._recording.timeout or 0) / 1000 or None

    async def run_step(self, number: int, step: RecordedStep) -> None:
        self._step_label = f"Step {number} ({step.type})"
        # Enter navigates on keyDown, but Recorder may record the navigation on the keyUp step.
        if step.type != "keyUp":
            self._last_began, self._began = self._began, time.monotonic()
            self._navigated.clear()
        if number in self._never_released:
            self._monitor.warn("key_skipped", f"{self._step_label}: The recording never lets this key go.")
        elif step.type not in ("keyUp", "close") or await self._has_target(step):
            frame = await self._dispatch(step)
            if step.asserted_events and step.type not in ("navigate", "close"):
                await self._wait_for_navigation(frame)
        if step.type != "click":
            self._input.clicked = None
        self.awaited = None

    async def is_present(self, step: RecordedStep) -> bool:
        """Return true if one of the step's selectors finds its element now."""
        search = element_search.ElementSearch(step, self._monitor, self._began, None)
        with suppress_any_matching(_TARGET_GONE_ERROR):
            for frame in await self._targets.find(step):
                match = await search.find_in_frame((await self.windows.get(frame.page)).tab, frame)
                if match and (search.needs_file_input or await optional_steps.is_shown(match.element)):
                    return True
        return False

    async def _has_target(self, step: RecordedStep) -> bool:
        """Return false if the step's window has closed itself, which leaves nothing to close or release."""
        deadline = time.monotonic() + min(_WINDOW_S, (self.get_timeout_s(step) or math.inf) / 2)
        while True:
            with suppress_any_matching(_TARGET_GONE_ERROR):
                if await self._targets.find(step):
                    return True
            if step.target == MAIN or self._targets.latest(step.target) or time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_S)

    async def _dispatch(self, step: RecordedStep) -> Frame:
        match step:
            case recorded.RecordedElementWait():
                is_satisfied = partial(element_search.is_wait_satisfied, step=step)
                frame, _ = await self._poll_frames(step, self._describe_element_wait(step), is_satisfied)
                return frame
            case recorded.RecordedExpressionWait():
                awaited = "the expression to give something true"
                frame, _ = await self._poll_frames(step, awaited, lambda _, root: is_truthy(root, step.expression))
                return frame
            case recorded.OnElement(selectors=chains) | recorded.RecordedScroll(selectors=list(chains)):
                return await self._run_element_step(step, chains)
        frame, _ = await self._poll_frames(step, "the page", lambda *_: asyncio.sleep(0, True))
        window = self.windows.current
        # A key may close the window before its call has returned.
        with suppress_any_if(lambda: window.tab.page.is_closed):
            await self._run_frame_step(step, window, frame)
        return frame

    async def _run_frame_step(self, step: RecordedStep, window: Window, frame: Frame) -> None:
        tab = window.tab
        match step:
            case recorded.RecordedNavigate() if step.url != BLANK and frame.parent_frame:
                await frame.goto(await tab.authenticator.take_credentials(step.url), wait_until=tab.load_state)
            case recorded.RecordedNavigate() if step.url != BLANK:
                await tab.goto(step.url)
            case recorded.RecordedKey():
                if not await self._input.press(window, step):
                    self._monitor.warn("key_skipped", f"{self._step_label}: The keyboard has no such key.")
            case recorded.RecordedScroll():
                await frame.evaluate(scripts.SCROLL_PAGE, [step.x, step.y])
            case recorded.RecordedViewport():
                await self.windows.set_viewport(step)
            case recorded.RecordedNetwork():
                speeds = {"downloadThroughput": step.download or -1, "uploadThroughput": step.upload or -1}
                conditions = {"offline": False, "latency": step.latency, **speeds}
                await tab.session.send("Network.emulateNetworkConditions", conditions)
            case recorded.RecordedClose() if not frame.parent_frame:
                await self.windows.close_current()

    async def _run_element_step(self, step: RecordedStep, chains: list[list[str]]) -> Frame:
        timeout_s = self.get_timeout_s(step)
        search = element_search.ElementSearch(step, self._monitor, self._last_began, timeout_s)
        wanted = "a file input" if search.needs_file_input else "something visible"
        awaited = f"{wanted} to match {self._describe_selectors(chains)}"
        awaited += ", with the recorded name or text" if search.uses_name_or_text else ""
        is_second_try = False
        while True:
            frame, match = await self._poll_frames(step, awaited, search.find_in_frame, search.pick_best)
            window, used = self.windows.current, self._describe_selectors([chains[match.alternative]])
            unmatched = f"Nothing matched {self._describe_selectors(chains[: match.alternative])}"
            if match.alternative and "selector_outdated" in self._spec.work.fail_on:
                raise failures.job_failed("selector_outdated", f"{unmatched}, and {used} was not used in its place.")
            self.awaited = f"{used}, which is disabled, covered or moving, or lacks what the step needs"
            try:
                await element_search.bring_into_view(frame)  # the search may have scrolled to another frame
                if not isinstance(step, recorded.RecordedChange):
                    await self._act(step, window, frame, match.element)
                elif not await self._change(step, frame, match.element, is_second_try):
                    is_second_try = True
                    continue
            except BrowserError:  # from a touch or a pen, which may close the window before its call has returned
                if not window.tab.page.is_closed:
                    raise
            except PlaywrightError as error:
                if _ELEMENT_REPLACED_ERROR in error.message.partition("\n")[0]:
                    continue
                if not (step.type in ("click", "doubleClick") and (window.tab.page.is_closed or frame.is_detached())):
                    raise
            if match.alternative:
                self._monitor.warn("selector_outdated", f"{self._step_label}: {unmatched}, so {used} was used.")
            return frame

    async def _act(self, step: RecordedStep, window: Window, frame: Frame, element: ElementHandle) -> None:
        match step:
            case recorded.RecordedClick():
                await self._input.click(window, frame, element, step)
                self._input.clicked = element
            case recorded.RecordedHover():
                await pointer.hover(element, frame)
            case recorded.RecordedScroll():
                await element.evaluate(scripts.SCROLL_ELEMENT, [step.x, step.y])

    async def _change(self, step: recorded.RecordedChange, frame: Frame, field: ElementHandle, at_once: bool) -> bool:
        if step.file_name:
            if step.file_name not in self._spec.uploads:
                raise failures.job_failed("step_failed", "It chooses a file, and the job has no asset of that name.")
            await field.wait_for_element_state("enabled")
            await uploads.set_files(field, frame, [step.file_name], self._spec.uploads)
            return True
        is_secret = bool(step.secret or step.totp)
        if is_secret and not target_frames.is_on_target_site(frame, step.target):
            message = f"The field is at {frame.url}, another site than the step's `target`, so it got no secret."
            raise failures.job_failed("step_failed", message)
        if self._spec.work.secret_names:
            await field.evaluate(MARK_FIELD, is_secret)
        value = await self._get_value(step, field)
        # Fill a secret at once. Typed key by key, each prefix would reach a page that logs or sends its input.
        return await self._input.change(self.windows.current, field, value, at_once or is_secret)

    async def _get_value(self, step: recorded.RecordedChange, field: ElementHandle) -> str:
        if not step.totp:
            return self._spec.secrets[step.secret] if step.secret else step.value or ""
        if step.digit in (None, 1):
            await field.wait_for_element_state("editable")
            self._code = await self._codes.generate(step.totp)
        return self._code[step.digit - 1 : step.digit] if step.digit else self._code

    async def _poll_frames(
        self,
        step: RecordedStep,
        awaited: str,
        probe: Callable[[Tab, Frame], Awaitable[T | None]],
        best: Callable[[dict[Frame, T]], dict[Frame, T]] = dict,
    ) -> tuple[Frame, T]:
        """Poll the step's frames until one has a result. They are looked up each time, as a page may replace them."""
        self.awaited = _describe_target(step)
        while True:
            with suppress_any_matching(_TARGET_GONE_ERROR):
                roots, results = await self._targets.find(step), {}
                if not roots and (cause := self._monitor.get_error(step.target)):
                    raise JobFailed(self._monitor.get_load_failure(step.target, cause))
                self.awaited = awaited if roots else _describe_target(step)
                for frame in roots:
                    window = await self.windows.get(frame.page)
                    if len(roots) == 1:
                        self.windows.use(window)
                    if result := await window.tab.retry_on_navigation(partial(_run_probe, probe, window, frame)):
                        results[frame] = result
                if fitting := best(results):
                    frame = self._pick_frame(step, {candidate: roots[candidate] for candidate in fitting})
                    self.windows.use(await self.windows.get(frame.page))
                    return frame, fitting[frame]
            await asyncio.sleep(_POLL_S)

    def _pick_frame(self, step: RecordedStep, roots: dict[Frame, Frame]) -> Frame:
        frames = list(roots)
        if len(frames) > 1 and not getattr(step, "selectors", None):
            if isinstance(step, recorded.RecordedKey) and len({frame.page for frame in frames}) == 1:
                return frames[0]  # a key goes to whichever has the focus
            frames = [frame for frame in frames if roots[frame] is self._targets.latest(step.target)] or frames
        if len(frames) > 1:
            message = f"{len(frames)} windows or frames at {step.target} fit, and nothing in the step tells them apart."
            raise failures.job_failed("step_failed", message)
        self._targets.bind(step.target, roots[frames[0]])
        return frames[0]

    async def _wait_for_navigation(self, frame: Frame) -> None:
        self.awaited = "the navigation that followed this step when it was recorded"
        tab = self.windows.current.tab
        # A navigation that has begun is enough, since it may end in a download and no document.
        while not (
            frame in self._navigated or frame.is_detached() or frame.page.is_closed() or tab.began > self._began
        ):
            await asyncio.sleep(_POLL_S)
        self.awaited = "the frame to load"
        if frame.parent_frame and not frame.is_detached():
            with suppress_any_if(lambda: frame.is_detached() or frame.page.is_closed()):
                await frame.wait_for_load_state(tab.load_state)

    def _listen(self, page: Page) -> None:
        page.on("framenavigated", lambda frame: self._navigated.add(frame))
        if self._spec.uploads:
            # Without a listener Chromium cancels the chooser that a recorded click opens, and a page may then remove
            # the input that the next step fills.
            page.on("filechooser", lambda _: None)

    def _describe_element_wait(self, step: recorded.RecordedElementWait) -> str:
        more = "".join(f", with the step's `{name}`" for name in ("properties", "attributes") if getattr(step, name))
        matches = f"{step.operator} {step.count} {'' if step.visible is None else 'visible '}matches"
        selectors = self._describe_selectors(step.selectors)
        return f"there {'not ' if step.visible is False else ''}to be {matches} of {selectors}{more}"

    def _describe_selectors(self, chains: list[list[str]]) -> str:
        texts = (HIDDEN if self.typed.is_in_chain(chain) else " >>> ".join(chain) for chain in chains)
        shown = (text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…" for text in texts)
        return " or ".join(f"`{text}`" for text in shown)


async def _run_probe(probe: Callable[[Tab, Frame], Awaitable[T]], window: Window, frame: Frame) -> T:
    await window.wait_for_page_events()
    return await probe(window.tab, frame)


def _describe_target(step: RecordedStep) -> str:
    target = "the page" if step.target == MAIN else f"a window or frame at {strip_query(step.target)}"
    return f"the frame {step.frame} of {target}" if step.frame else target

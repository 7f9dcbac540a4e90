"""Replays a recording's mouse and keyboard input."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Sequence

from playwright.async_api import ElementHandle, Frame, JSHandle
from playwright.async_api import Error as PlaywrightError

from apps.browser.automation import pointer
from apps.browser.automation.attachment import Window
from apps.browser.failures import job_failed
from apps.browser.recorder import scripts
from apps.browser.recorder.field_formats import is_formatted
from apps.jobspec.recording import RecordedClick, RecordedKey, RecordedStep
from apps.jobspec.recording_redaction import NO_KEY

MAX_TYPED_CHARACTERS = 200
"""A longer text is filled in at once, and not typed."""
VALUE_WAIT_S = 1
"""How long a field may take to show its new value."""

_POLL_S = 0.05
_PAGE_GONE_ERROR = re.compile("context was destroyed|Cannot find context|detached|has been closed")
_BUTTONS: dict[str, pointer.Button] = {"primary": "left", "auxiliary": "middle", "secondary": "right"}
_PICKER_TYPES = ("color", "date", "datetime-local", "month", "range", "time", "week")
_TEXT_TYPES = ("text", "email", "number", "password", "search", "tel", "url", "textarea", "editable")
_SHORTCUTS = ("Control", "Meta", "Alt")
_MODIFIERS = (*_SHORTCUTS, "Shift")
_MODIFIER_BITS = {"Alt": 1, "Control": 2, "Meta": 4, "Shift": 8}
_COMPOSITION_KEYS = (NO_KEY, "Dead", "Process", "Compose")


def find_unreleased_modifiers(steps: Sequence[RecordedStep]) -> set[int]:
    """Return the numbers of the steps that press a modifier which was released in another window, as after Alt-Tab."""
    unreleased: set[int] = set()
    pressed: dict[str, list[int]] = {}
    for number, step in enumerate(steps, 1):
        if isinstance(step, RecordedKey) and step.key.startswith(_MODIFIERS):
            run = pressed.pop(step.key, [])
            if step.type == "keyDown":
                repeats = number - 1 in run[-1:]  # a held key repeats
                unreleased.update(() if repeats else run)
                pressed[step.key] = [*run, number] if repeats else [number]
    return unreleased.union(*pressed.values())


class InputActions:
    def __init__(self) -> None:
        self.clicked: ElementHandle | None = None
        """The element that the previous step clicked."""
        self._held: set[str] = set()

    async def click(self, window: Window, frame: Frame, element: ElementHandle, step: RecordedClick) -> None:
        await element.wait_for_element_state("stable")
        offset = [step.offset_x, step.offset_y]
        count, button = 2 if step.type == "doubleClick" else 1, _BUTTONS.get(step.button)
        if button and step.device_type == "mouse":
            await _click_with_mouse(frame, element, offset, button, count, step.duration)
            return
        position = await element.evaluate(scripts.GET_CLICK_POINT, offset)
        point, session = await pointer.wait_for_point(element, frame, position), window.tab.session
        modifiers = sum(bit for name, bit in _MODIFIER_BITS.items() if any(key.startswith(name) for key in self._held))
        if step.device_type == "touch":
            await pointer.tap(session, point, count, step.duration, modifiers)
        else:
            name = button or step.button
            await pointer.click_over_cdp(session, point, step.device_type, name, count, step.duration, modifiers)
        await pointer.wait_until_handled(frame)

    async def change(self, window: Window, element: ElementHandle, value: str, at_once: bool) -> bool:
        """Set a field's value. Return false if typing failed, and filling the text in at once may still work."""
        field_type, is_ready = await element.evaluate(scripts.DESCRIBE_FIELD)
        expected: str | bool | None = value
        if field_type in _TEXT_TYPES:
            await self._write(window, element, value, at_once, is_ready)
        elif field_type in _PICKER_TYPES:
            await element.fill(value)
        elif field_type == "select":
            await element.select_option(value=value)
            # A click before this step has opened the list, which would take the next keys for itself.
            await element.evaluate("field => { field.blur(), field.focus(); }")
        elif field_type in ("checkbox", "radio"):
            await element.wait_for_element_state("enabled")
            same_frame = self.clicked and await self.clicked.owner_frame() is await element.owner_frame()
            expected = await element.evaluate(scripts.SET_CHECKED, [value, self.clicked if same_frame else None])
        elif field_type == "file":
            if value:
                raise job_failed(
                    "step_failed", r"It chooses a file, so its `value` must be C:\fakepath\ and an asset's name."
                )
            await element.set_input_files([])
        elif not await element.evaluate(scripts.SET_VALUE, value):
            raise job_failed("step_failed", "The element is not a field.")
        may_format = field_type not in ("password", "select")
        if expected is None or await _wait_for_value(element, expected, may_format):
            return True
        if field_type in _TEXT_TYPES and not at_once:
            return False
        raise job_failed("step_failed", "The field did not keep the value: the page refused, cut or replaced it.")

    async def _write(self, window: Window, element: ElementHandle, text: str, at_once: bool, is_ready: bool) -> None:
        """A field that `is_ready` needs none of Playwright's waits, each of which takes several CDP calls."""
        # Pasted text is recorded while Control is down, and a line break must not become an Enter that sends the form.
        is_pasted = any(key.startswith(_SHORTCUTS) for key in self._held)
        is_typed = not (at_once or is_pasted) and text.isprintable() and 0 < len(text) <= MAX_TYPED_CHARACTERS
        if not is_ready:
            await element.wait_for_element_state("editable")
        async with _restrict_input_to(element, selects_text=is_typed and is_ready):
            if not is_typed:
                await element.fill(text)
                return
            if not is_ready:
                await element.select_text()
            if not (is_ready and await element.evaluate(scripts.HAS_FOCUS)):
                await element.focus()
            await window.page.keyboard.type(text[:-1])
            # This raises if the page has navigated, which only the last key may cause.
            if await element.evaluate("field => field.isConnected"):
                await window.page.keyboard.type(text[-1])

    async def press(self, window: Window, step: RecordedKey) -> bool:
        """Press or release a key. Return false if the keyboard has no such key."""
        keyboard, is_down = window.page.keyboard, step.type == "keyDown"
        (self._held.add if is_down else self._held.discard)(step.key)
        if step.key in _COMPOSITION_KEYS:
            return True
        try:
            await (keyboard.down if is_down else keyboard.up)(step.key)
        except PlaywrightError as error:
            if "Unknown key" not in error.message:
                raise
            if is_down and len(step.key) > 1:
                return False
            if is_down:
                await keyboard.insert_text(step.key)
        return True


async def _click_with_mouse(
    frame: Frame, element: ElementHandle, offset: list[float | None], button: pointer.Button, count: int, hold_ms: float
) -> None:
    """Click an element that has stopped moving.

    Playwright's `click` would wait another two frames to see that, so it is used only if something is in the way.
    """
    if frame.parent_frame:
        target = {"position": await element.evaluate(scripts.GET_CLICK_POINT, offset)}
    else:
        target = await element.evaluate(scripts.PREPARE_CLICK, offset)
    if point := target.get("point"):
        await frame.page.mouse.click(**point, button=button, click_count=count, delay=hold_ms)
        if not await _remove_click_guard(element):
            return
    await pointer.click(element, frame, button=button, click_count=count, delay=hold_ms, position=target["position"])


async def _remove_click_guard(element: ElementHandle) -> bool:
    """Return true if the guard has blocked the click."""
    with contextlib.suppress(PlaywrightError):  # it has gone with its document
        return bool(await element.evaluate(scripts.REMOVE_CLICK_GUARD))
    return False


@contextlib.asynccontextmanager
async def _restrict_input_to(field: ElementHandle, selects_text: bool) -> AsyncIterator[None]:
    guard = await field.evaluate_handle(scripts.GUARD_INPUT, selects_text)
    try:
        yield
    except PlaywrightError:
        await _remove_guard(guard)
        raise
    await _remove_guard(guard)  # not on a timeout, since the page may be unresponsive


async def _remove_guard(guard: JSHandle) -> None:
    with contextlib.suppress(PlaywrightError):  # it has gone with its document
        await guard.evaluate("guard => guard.abort()")


async def _wait_for_value(field: ElementHandle, expected: str | bool, may_format: bool) -> bool:
    """Wait until the field has the value. A field that was removed from the page is judged by its last value."""
    deadline = time.monotonic() + VALUE_WAIT_S
    while True:
        is_last = time.monotonic() > deadline
        try:
            actual, is_connected = await field.evaluate(scripts.GET_VALUE)
        except PlaywrightError as error:
            if _PAGE_GONE_ERROR.search(error.message):  # a complete code or a choice may submit its form
                return True
            raise
        if actual == expected or (may_format and isinstance(expected, str) and is_formatted(expected, actual)):
            return True
        if is_last or not is_connected:
            return False
        await asyncio.sleep(_POLL_S)

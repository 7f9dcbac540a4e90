"""Adapts Playwright's locators and frames to the code that needs no Playwright."""

import contextlib
from typing import Any, Literal

from playwright.async_api import Frame, Locator
from playwright.async_api import TimeoutError as PlaywrightTimeoutError

from apps.browser.automation import frame_geometry
from apps.browser.automation.errors import translate_errors
from apps.browser.page.geometry import Bounds

_WAIT_MS = 2000
PART_CHARACTERS = 1_000_000


async def wait_for(locator: Locator, state: Literal["attached", "detached", "visible"] = "attached") -> None:
    """Wait for the first match, in several short waits. In a long one Playwright looks only twice a second."""
    while True:
        with contextlib.suppress(PlaywrightTimeoutError):
            return await locator.first.wait_for(state=state, timeout=_WAIT_MS)


async def send_text(frame: Frame, text: str) -> object:
    """Return an argument for `frame.evaluate` that the page gets as `{text}`.

    A long text goes in parts. The time for which one message blocks the driver grows with the square of its size.
    """
    if len(text) <= PART_CHARACTERS:
        return {"text": text}
    holder = await frame.evaluate_handle("() => ({text: ''})")
    for start in range(0, len(text), PART_CHARACTERS):
        await holder.evaluate("(holder, part) => { holder.text += part; }", text[start : start + PART_CHARACTERS])
    return holder


class LocatedElement:
    """The first match of a locator, as an `Element`."""

    def __init__(self, locator: Locator, frame: Frame) -> None:
        self._locator, self._frame = locator.first, frame

    async def wait_until_attached(self) -> None:
        with translate_errors():
            await wait_for(self._locator)

    async def wait_until_visible(self) -> None:
        with translate_errors():
            await wait_for(self._locator, "visible")

    async def evaluate(self, function: str, argument: Any = None, /) -> Any:
        with translate_errors():
            return await self._locator.evaluate(function, argument)

    async def get_bounds(self) -> Bounds | None:
        with translate_errors():
            if self._frame.parent_frame:
                return await frame_geometry.get_bounds(self._locator, self._frame)
            box = await self._locator.bounding_box()
        return Bounds(**box) if box else None


class LocatedFrame:
    """One of Playwright's frames, as a `ScriptableFrame`."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    @property
    def url(self) -> str:
        return self._frame.url

    async def evaluate(self, function: str, argument: Any = None, /) -> Any:
        with translate_errors():
            return await self._frame.evaluate(function, argument)

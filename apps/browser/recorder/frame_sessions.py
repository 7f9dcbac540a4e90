"""Opens a CDP session with one of Playwright's frames."""

import contextlib

from playwright.async_api import CDPSession, Frame
from playwright.async_api import Error as PlaywrightError


async def open_frame_session(frame: Frame) -> CDPSession | None:
    """Open a CDP session with an out-of-process iframe. Return None for one in its parent's process, which has none."""
    with contextlib.suppress(PlaywrightError):
        return await frame.page.context.new_cdp_session(frame)
    return None

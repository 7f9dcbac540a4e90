"""Sends `Page.captureScreenshot`, and gets the image in the format that a job asks for."""

import asyncio
import base64
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from apps.browser.capture import stitch
from apps.browser.failures import BrowserError, job_failed
from apps.browser.page.tab import Tab
from apps.jobspec.outputs import ScreenshotOptions

DEFAULT_QUALITY = 80

_CAPTURE_TRIES = 4


def get_encoding(options: ScreenshotOptions) -> dict[str, Any]:
    if options.format == "png":
        return {"format": "png"}
    return {"format": options.format, "quality": DEFAULT_QUALITY if options.quality is None else options.quality}


async def capture_encoded(tab: Tab, area: dict[str, Any], options: ScreenshotOptions) -> bytes:
    encoding = get_encoding(options)
    if options.format != "webp":
        return await capture(tab, area | encoding)
    # WebP takes seconds to encode for a tall page, so that is done outside the browser, which other jobs share.
    return await asyncio.to_thread(stitch.stitch_grid, [[await capture(tab, area)]], encoding, options.omit_background)


async def capture(tab: Tab, parameters: dict[str, Any]) -> bytes:
    return await retry_capture(partial(_send_capture_command, tab, {"optimizeForSpeed": True, **parameters}))


async def retry_capture(send: Callable[[], Awaitable[dict[str, Any]]]) -> bytes:
    """Send `Page.captureScreenshot` until it gives an image: a few calls in a thousand find no frame to copy."""
    for tries_left in reversed(range(_CAPTURE_TRIES)):
        try:
            response = await send()
        except BrowserError as error:
            if "Unable to capture" not in error.message or not tries_left:
                raise
        else:
            if response["data"]:
                return base64.b64decode(response["data"])
    raise job_failed("capture_failed", "The browser gave an empty image.")


async def _send_capture_command(tab: Tab, parameters: dict[str, Any]) -> dict[str, Any]:
    """Capturing beyond the viewport changes the page's preferences as it begins and ends, and so turns touch off."""
    response = tab.session.send("Page.captureScreenshot", parameters)
    if parameters.get("captureBeyondViewport"):
        tab.context.touch.reapply()  # the page gets this before it is painted
        response.add_done_callback(lambda _: tab.context.touch.reapply())
    return await response

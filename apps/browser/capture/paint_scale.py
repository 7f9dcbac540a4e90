"""Saves CPU in a job that takes no screenshot, by having Chromium paint the screen at a small scale.

The page cannot see this scale. Printing does not use it, and `Page.captureScreenshot` replaces it while it captures.
"""

from apps.browser.cdp.page import Page

_SCALE = 1 / 16
"""A power of two. With another number, the rectangles of an IntersectionObserver have rounding errors."""


def reduce_paint_scale(page: Page) -> None:
    """Reduce the scale until the page has an iframe. A PDF may need a screenshot of the iframe, at its full scale."""
    if page.metrics["mobile"]:  # Chromium sometimes zooms such a page in when the scale changes
        return
    session = page.session

    def restore(_: object) -> None:
        session.off("Page.frameAttached", restore)
        session.post("Emulation.setDeviceMetricsOverride", page.metrics)

    session.on("Page.frameAttached", restore)
    session.post("Emulation.setDeviceMetricsOverride", page.metrics | {"scale": _SCALE})

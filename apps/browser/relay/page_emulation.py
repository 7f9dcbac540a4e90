"""Runs a client's emulation commands and screenshots in the worker's own session with the page.

Chromium keeps these settings for each session, and the last session to apply them wins. A screenshot applies those of
its own session, and a navigation to another process those of all. In one session they cannot undo each other, and a
capture after the client's work shows the page as the client left it.
"""

from apps.browser.cdp import emulation
from apps.browser.cdp.connection import CdpSession, Params
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.page import Page

METHODS = (
    "Emulation.setDeviceMetricsOverride",
    "Emulation.clearDeviceMetricsOverride",
    "Emulation.setEmulatedMedia",
    "Page.captureScreenshot",
)


async def run(context: BrowserContext, page: Page, method: str, params: Params) -> Params:
    """Run one of `METHODS`. Whatever the command leaves unset or clears is taken from the profile."""
    if method == "Page.captureScreenshot":
        return await page.session.send(method, params)
    if method == "Emulation.setEmulatedMedia":
        defaults = context.default_media
        features = [*defaults["features"], *(params.get("features") or ())]
        values = {feature["name"]: feature["value"] for feature in features if feature["value"]}
        features = [{"name": name, "value": value} for name, value in values.items()]
        await page.set_media(media=params.get("media") or defaults["media"], features=features)
    else:
        chosen = params if method == "Emulation.setDeviceMetricsOverride" else {}
        defaults = emulation.build_metrics(context.device)
        await page.set_metrics(defaults | {name: value for name, value in chosen.items() if value})
    return {}


def copy_media_type(page: Page, session: CdpSession) -> None:
    """Give a client's session the page's media type. Even an unset one is applied again in each new process."""
    session.post("Emulation.setEmulatedMedia", {"media": page.media["media"]})

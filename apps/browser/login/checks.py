"""Checks whether a page is logged in, by a class's `logged_in` and `logged_out` signs."""

import asyncio
import contextlib
import time

from playwright.async_api import Error as PlaywrightError

from apps.browser.automation.attachment import Window
from apps.browser.steps import element_conditions
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.jobspec import steps
from apps.jobspec.login import Login, Sign
from apps.jobspec.outcome import LOGIN_REQUIRED
from apps.jobspec.recording_redaction import strip_query

SIGN_WAIT_S = 5
"""A page has this long to show the `logged_in` sign."""
POLL_S = 0.1
UNAUTHORIZED_STATUSES = (401, 403)
SHOWS_LOGGED_OUT = "The page shows `logged_out`."


def login_required(message: str) -> JobFailed:
    return JobFailed(Failure(ErrorKind.APPLICATION, LOGIN_REQUIRED, message, permanent=True))


def is_same_page(url: str, other: str) -> bool:
    return strip_query(url).removesuffix("/") == strip_query(other).removesuffix("/")


async def shows_sign(window: Window, sign: Sign | None) -> bool:
    if sign is None:
        return False
    expected = steps.Expect(do="expect", **sign.model_dump(exclude_none=True))
    with contextlib.suppress(PlaywrightError):  # the page is navigating
        await window.wait_for_page_events()
        return await element_conditions.Expectation(expected).find_mismatch(window.page.main_frame) is None
    return False


async def get_logged_out_reason(window: Window, logged_in: Sign | None, logged_out: Sign | None) -> str | None:
    """Return why the page is not logged in, or None if it is."""
    until = time.monotonic() + SIGN_WAIT_S
    while not await shows_sign(window, logged_out):
        if logged_in is None or await shows_sign(window, logged_in):
            return None
        if time.monotonic() > until:
            return "The page does not show `logged_in`."
        await asyncio.sleep(POLL_S)
    return SHOWS_LOGGED_OUT


async def passes_check_url(window: Window, login: Login) -> bool:
    """Return true if the class has no `check_url`, or that page is logged in."""
    if not login.check_url:
        return True
    tab = window.tab
    await tab.goto(login.check_url, "load")
    try:
        await tab.wait_for_document()
    except JobFailed as error:
        if error.failure.status in UNAUTHORIZED_STATUSES:
            return False
        raise
    was_redirected = is_same_page(tab.url, login.page) and not is_same_page(login.page, login.check_url)
    return not was_redirected and await get_logged_out_reason(window, login.logged_in, login.logged_out) is None

"""Converts Playwright's errors into Loadline's own BrowserError."""

import contextlib
import re
from collections.abc import Callable, Iterator

from playwright.async_api import Error as PlaywrightError

from apps.browser import failures
from apps.browser.failures import BrowserError


def get_error_message(error: PlaywrightError) -> str:
    """Return the error's message without the name of Playwright's method, its call log or a stack trace."""
    text = re.split(r"\n\s*(?:Call log:|Browser logs:|at )", error.message)[0]
    text = re.sub(r"^\w+\.\w+: (Protocol error \([\w.]+\): )?(Error: )?", "", text)
    if several := re.match(r"strict mode violation: .*? resolved to (\d+) elements", text, re.S):
        return f"The selector matches {several[1]} elements, and must match one. Add ` >> nth=0` for the first."
    return text.strip()


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except PlaywrightError as error:
        raise BrowserError(get_error_message(error)) from error


@contextlib.contextmanager
def suppress_any_if(condition: Callable[[], bool]) -> Iterator[None]:
    """`failures.suppress_if`, for a block that also calls Playwright."""
    with failures.suppress_if(condition), translate_errors():
        yield


@contextlib.contextmanager
def suppress_any_matching(pattern: re.Pattern[str]) -> Iterator[None]:
    """`failures.suppress_matching`, for a block that also calls Playwright."""
    with failures.suppress_matching(pattern), translate_errors():
        yield

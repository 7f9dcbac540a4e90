"""Converts Chromium's and Playwright's errors into a job's failures."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterator
from http import HTTPStatus

from playwright.async_api import Error as PlaywrightError

from apps.core.failures import ErrorKind, Failure, JobFailed

BROWSER_LOST = Failure(ErrorKind.INFRASTRUCTURE, "browser_lost", "The browser died or stopped answering.")
PAGE_CRASHED = Failure(ErrorKind.APPLICATION, "page_crashed", "The page crashed, most likely for want of memory.")
RENDERER_KILLED = Failure(
    ErrorKind.INFRASTRUCTURE, "renderer_killed", "The page's process was killed, through no fault of the page."
)
PAGE_CLOSED = Failure(ErrorKind.APPLICATION, "page_closed", "The page closed its own window.")

# Chromium's error name, our code, the message, and whether the failure is permanent.
_NETWORK_ERRORS = (
    ("CERT_|CERTIFICATE_", "bad_certificate", "has a certificate that is not trusted", True),
    ("SSL_|BAD_SSL_", "tls_failed", "did not complete a TLS handshake", True),
    ("TOO_MANY_REDIRECTS", "redirect_loop", "redirects without end", True),
    ("UNSAFE_PORT", "unsafe_port", "is on a port that browsers refuse", True),
    ("UNSAFE_REDIRECT|UNKNOWN_URL_SCHEME|INVALID_REDIRECT", "bad_redirect", "leads to something other than http", True),
    ("EMPTY_RESPONSE|CONNECTION_(RESET|CLOSED|ABORTED)", "connection_reset", "hung up without a whole answer", False),
    ("CONTENT_LENGTH_MISMATCH|INCOMPLETE_CHUNKED", "connection_reset", "hung up without a whole answer", False),
    ("INVALID_(HTTP_)?RESPONSE|RESPONSE_HEADERS_|CONTENT_DECODING", "bad_response", "gave a malformed answer", True),
)


def job_failed(code: str, message: str, kind: ErrorKind = ErrorKind.APPLICATION) -> JobFailed:
    return JobFailed(Failure(kind, code, message))


def limit_exceeded(name: str, value: int, problem: str) -> JobFailed:
    message = f"{problem}; the limit `{name}` is {value}."
    return JobFailed(Failure(ErrorKind.POLICY, "limit_exceeded", message, permanent=True))


def unknown_secret(name: str) -> JobFailed:
    return job_failed("unknown_secret", f"The job's identity has no secret named `{name}`.")


def http_error(url: str, status: int) -> Failure:
    phrase = next((f" {known.phrase}" for known in HTTPStatus if known == status), "")
    return Failure(ErrorKind.APPLICATION, "http_error", f"{url} answered {status}{phrase}.", status=status)


def network_error(url: str, error: str) -> Failure:
    name = error.removeprefix("net::")
    for pattern, code, problem, permanent in _NETWORK_ERRORS:
        if re.match(f"ERR_({pattern})", name):
            return Failure(ErrorKind.NETWORK, code, f"{url} {problem} ({name}).", permanent=permanent)
    return Failure(ErrorKind.NETWORK, "network_error", f"{url} could not be loaded ({name}).")


def get_error_message(error: PlaywrightError) -> str:
    """Return the error's message without the name of Playwright's method, its call log or a stack trace."""
    text = re.split(r"\n\s*(?:Call log:|Browser logs:|at )", error.message)[0]
    text = re.sub(r"^\w+\.\w+: (Protocol error \([\w.]+\): )?(Error: )?", "", text)
    if several := re.match(r"strict mode violation: .*? resolved to (\d+) elements", text, re.S):
        return f"The selector matches {several[1]} elements, and must match one. Add ` >> nth=0` for the first."
    return text.strip()


@contextlib.asynccontextmanager
async def best_effort(timeout_s: float | None) -> AsyncIterator[None]:
    """Run a block with a timeout, and continue after the block if it times out or Playwright raises an error."""
    with contextlib.suppress(PlaywrightError, TimeoutError):
        async with asyncio.timeout(timeout_s):
            yield


@contextlib.contextmanager
def suppress_if(condition: Callable[[], bool]) -> Iterator[None]:
    """Suppress a Playwright error if the condition, such as `page.is_closed`, holds once the error has been raised."""
    try:
        yield
    except PlaywrightError:
        if not condition():
            raise


@contextlib.contextmanager
def suppress_matching(pattern: re.Pattern[str]) -> Iterator[None]:
    """Suppress a Playwright error whose first line matches the pattern."""
    try:
        yield
    except PlaywrightError as error:
        if not pattern.search(error.message.partition("\n")[0]):
            raise

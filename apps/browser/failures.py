"""The error that a call to the browser raises, and the failures that Chromium's errors become."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterator
from http import HTTPStatus

from apps.core.failures import ErrorKind, Failure, JobFailed

BROWSER_LOST = Failure(ErrorKind.INFRASTRUCTURE, "browser_lost", "The browser died or stopped answering.")
PLAYWRIGHT_LOST = Failure(
    ErrorKind.INFRASTRUCTURE, "browser_lost", "Playwright's process died, stopped answering or fell too far behind."
)
PAGE_CRASHED = Failure(ErrorKind.APPLICATION, "page_crashed", "The page crashed, most likely for want of memory.")
RENDERER_KILLED = Failure(
    ErrorKind.INFRASTRUCTURE, "renderer_killed", "The page's process was killed, through no fault of the page."
)
PAGE_CLOSED = Failure(ErrorKind.APPLICATION, "page_closed", "The page closed its own window.")

# Chromium's error name, our code, the message, and whether the failure is permanent.
_NETWORK_ERRORS = (
    ("SSL_|BAD_SSL_", "tls_failed", "did not complete a TLS handshake", True),
    ("TOO_MANY_REDIRECTS", "redirect_loop", "redirects without end", True),
    ("UNSAFE_PORT", "unsafe_port", "is on a port that browsers refuse", True),
    ("UNSAFE_REDIRECT|UNKNOWN_URL_SCHEME|INVALID_REDIRECT", "bad_redirect", "leads to something other than http", True),
    ("EMPTY_RESPONSE|CONNECTION_(RESET|CLOSED|ABORTED)", "connection_reset", "hung up without a whole answer", False),
    ("CONTENT_LENGTH_MISMATCH|INCOMPLETE_CHUNKED", "connection_reset", "hung up without a whole answer", False),
    ("INVALID_(HTTP_)?RESPONSE|RESPONSE_HEADERS_|CONTENT_DECODING", "bad_response", "gave a malformed answer", True),
)


class BrowserError(Exception):
    """A command failed, a script threw an exception, or the page has gone."""

    def __init__(self, message: str, refused_method: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.refused_method = refused_method
        """The CDP method, if the browser responded to one with this error."""


def job_failed(code: str, message: str, kind: ErrorKind = ErrorKind.APPLICATION) -> JobFailed:
    return JobFailed(Failure(kind, code, message))


def limit_exceeded(name: str, value: int, problem: str) -> JobFailed:
    message = f"{problem}; the limit `{name}` is {value}."
    return JobFailed(Failure(ErrorKind.POLICY, "limit_exceeded", message, permanent=True))


def context_refused(problem: str) -> JobFailed:
    return job_failed("context_refused", f"The profile, session or cookies are not valid: {problem}")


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


@contextlib.contextmanager
def fail_as(code: str) -> Iterator[None]:
    """Fail the job with this code if the block raises a BrowserError."""
    try:
        yield
    except BrowserError as error:
        raise job_failed(code, error.message) from error


@contextlib.asynccontextmanager
async def best_effort(timeout_s: float | None) -> AsyncIterator[None]:
    """Run a block with a timeout, and continue after the block if it times out or the browser gives an error."""
    with contextlib.suppress(BrowserError, TimeoutError):
        async with asyncio.timeout(timeout_s):
            yield


@contextlib.contextmanager
def suppress_if(condition: Callable[[], bool]) -> Iterator[None]:
    """Suppress a BrowserError if the condition, such as a closed page, holds once the error has been raised."""
    try:
        yield
    except BrowserError:
        if not condition():
            raise


@contextlib.contextmanager
def suppress_matching(pattern: re.Pattern[str]) -> Iterator[None]:
    """Suppress a BrowserError whose first line matches the pattern."""
    try:
        yield
    except BrowserError as error:
        if not pattern.search(error.message.partition("\n")[0]):
            raise

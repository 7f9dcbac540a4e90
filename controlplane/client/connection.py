"""HTTP requests to one server, retried while it is busy or unreachable. Every request of the client is idempotent."""

import email.utils
import random
import re
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import httpx

from controlplane.client.errors import LoadlineError, Refused, Unreachable

T = TypeVar("T")
Token = str | Callable[[], str]
OnRetry = Callable[[LoadlineError, float], None]

_GATEWAY_STATUSES = (502, 503, 504)
_MAX_BACKOFF_S = 5


class Connection:
    def __init__(
        self, url: str, token: Token, patience_s: float, headers: Mapping[str, str], on_retry: OnRetry | None
    ) -> None:
        self.url = _parse_base_url(url)
        self._token = token if callable(token) else lambda: token
        self._patience_s = patience_s
        self._on_retry = on_retry
        self._closed = threading.Event()
        self._secret()  # refuse a missing or malformed token at once
        is_https = self.url.startswith("https:")
        self._http = httpx.Client(
            headers=headers,
            timeout=httpx.Timeout(60, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            # A proxy from the environment only tunnels HTTPS, but could read the token in plain HTTP.
            trust_env=is_https,
            # Plain HTTP needs no certificate authorities, which take longer to load than a request takes.
            verify=is_https or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def send(
        self, method: str, path: str, read: Callable[[httpx.Response], T], headers: Mapping[str, str], **body: Any
    ) -> T:
        """Send the request with retries. `read` gets the streamed response, and runs again if the stream breaks."""
        give_up_at, failures = None, 0
        while True:
            try:
                return self._send_once(method, path, read, headers, body)
            except (Refused, Unreachable) as error:
                give_up_at = give_up_at or time.monotonic() + self._patience_s
                delay_s = _retry_delay_s(error, failures)
                if delay_s is None or time.monotonic() + delay_s > give_up_at or self._closed.is_set():
                    raise
                if self._on_retry:
                    self._on_retry(error, delay_s)
                if self._closed.wait(delay_s):
                    raise
                failures += 1

    def _send_once(
        self, method: str, path: str, read: Callable[[httpx.Response], T], headers: Mapping[str, str], body: Any
    ) -> T:
        secret = self._secret()
        headers = {**headers, "Authorization": f"Bearer {secret}"}
        try:
            with self._http.stream(method, f"{self.url}/api/v1/{path}", headers=headers, **body) as response:
                if response.is_success:
                    return read(response)
                response.read()
                failure = self._build_error(response)
        except httpx.RequestError as error:
            code = "bad_certificate" if _is_certificate_error(error) else "unreachable"
            failure = Unreachable(code, f"{self.url} does not answer: {str(error) or type(error).__name__}")
        # Raised outside the `except`, so that it does not chain the httpx error, which holds the request's headers.
        failure.message = failure.message.replace(secret, "[token]")
        failure.args = (failure.code, failure.message)
        raise failure

    def _secret(self) -> str:
        secret = self._token().strip()
        # httpx's own error for an invalid header value would quote the token.
        if not re.fullmatch(r"[!-~]+", secret):
            raise LoadlineError("invalid", "Set LOADLINE_TOKEN to what `loadline token USER` prints.", "token")
        return secret

    def _build_error(self, response: httpx.Response) -> LoadlineError:
        problem: dict[str, Any] = {}
        with suppress(ValueError):
            if isinstance(body := response.json(), dict) and {"code", "detail"} <= set(body):
                problem = body
        status = f"{self.url} answers {response.status_code} {response.reason_phrase}"
        if problem:
            refused = Refused(str(problem["code"]), str(problem["detail"]), problem.get("field"))
        elif response.status_code in _GATEWAY_STATUSES and "Retry-After" not in response.headers:
            return Unreachable("unreachable", f"{status}.")
        elif response.has_redirect_location:
            location = response.headers["Location"]
            refused = Refused("redirected", f"{status}, to {location}. The token is not sent there.")
        else:
            refused = Refused("unexpected_answer", f"{status}, and not as Loadline would.")
        refused.status, refused.errors = response.status_code, problem.get("errors", ())
        refused.retry_after_s = _parse_retry_after(response.headers.get("Retry-After", ""))
        return refused


def _parse_base_url(url: str) -> str:
    with suppress(httpx.InvalidURL):
        parts = httpx.URL(url.strip())
        is_plain = not (parts.userinfo or parts.query or parts.fragment) and (parts.port or 0) < 65536
        if parts.scheme in ("http", "https") and parts.host and is_plain:
            return str(parts).rstrip("/").removesuffix("/api/v1")
    # The URL is not quoted, since it may hold a password or be the token.
    message = "The server (LOADLINE_URL) must be like https://loadline.example, with no password or query."
    raise LoadlineError("invalid", message, "url")


def _retry_delay_s(error: LoadlineError, failures: int) -> float | None:
    """Return the delay before a retry, or None if retrying is useless. Jitter spreads out clients rejected together."""
    if isinstance(error, Refused):
        if error.status not in (429, *_GATEWAY_STATUSES):
            return None
        if error.retry_after_s:
            return error.retry_after_s + random.uniform(0, 0.25)
    elif error.code == "bad_certificate":
        return None
    return min(0.1 * 2.0 ** min(failures, 10), _MAX_BACKOFF_S) * random.uniform(0.5, 1)


def _parse_retry_after(retry_after: str) -> float | None:
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return max(0, email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None


def _is_certificate_error(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None

"""Pauses the requests that a rule asks for, in every page, frame and worker of a context, and lets the rule answer."""

import base64
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

from apps.browser.cdp.connection import Command, Params
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.network import to_resource_type
from apps.browser.cdp.page import Page
from apps.browser.cdp.target import Target
from apps.jobspec.http_auth import Credentials


class PausedRequest:
    """A `Fetch.requestPaused` event. The request waits until it is resumed, failed or answered."""

    def __init__(self, target: Target, event: Params) -> None:
        self.target = target
        self.event = event
        self.url: str = event["request"]["url"]
        self.headers: dict[str, str] = event["request"]["headers"]
        self.resource_type = to_resource_type(event["resourceType"])
        self.has_response = "responseStatusCode" in event or "responseErrorReason" in event
        self.is_preflight = "Access-Control-Request-Method" in self.headers
        self._overrides: Params = {}

    def is_navigation_of(self, page: Page) -> bool:
        return self.resource_type == "document" and self.event.get("frameId") == page.id

    def set_headers(self, headers: Mapping[str, str]) -> None:
        """Add or replace headers, for when the request is resumed. A redirect does not keep them."""
        replaced = {name.lower() for name in headers}
        self.headers = {name: value for name, value in self.headers.items() if name.lower() not in replaced}
        self.headers.update(headers)
        self._overrides["headers"] = _to_entries(self.headers)

    def set_url(self, url: str) -> None:
        """Request another URL when the request is resumed. The page does not see the change."""
        self._overrides["url"] = url

    def resume(self) -> None:
        self._post("Fetch.continueRequest", self._overrides)

    def resume_response(self, headers: list[dict[str, str]]) -> None:
        status = self.event["responseStatusCode"]
        self._post("Fetch.continueResponse", {"responseCode": status, "responseHeaders": headers})

    def fail(self, reason: str) -> None:
        self._post("Fetch.failRequest", {"errorReason": reason})

    def fulfill(self, content_type: str, body: bytes = b"", status: int = 200) -> None:
        self.respond(status, {"Content-Type": content_type, "Content-Length": str(len(body))}, body)

    def respond(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        if origin := self.headers.get("Origin"):  # as for a font or a module in a sandboxed frame
            headers |= {"Access-Control-Allow-Origin": origin, "Access-Control-Allow-Credentials": "true"}
        response = {"responseCode": status, "responseHeaders": _to_entries(headers)}
        self._post("Fetch.fulfillRequest", response | {"body": base64.b64encode(body).decode()})

    def _post(self, method: str, params: Params) -> None:
        def fail_on_error(response: Params) -> None:
            if "error" in response and method != "Fetch.failRequest":  # or the request would stay paused
                self.fail("Failed")

        self.target.session.post(method, {"requestId": self.event["requestId"], **params}, fail_on_error)


@dataclass(frozen=True, eq=False)
class InterceptionRule:
    patterns: Sequence[Params]
    """The `Fetch.RequestPattern`s to pause. Each paused request costs a round trip, so they should be narrow."""
    handle: Callable[[PausedRequest], bool]
    """Is also given the requests that other rules have paused. Returns true if it takes this one."""


class Interceptor:
    """A session has only one set of patterns, so all rules share it. The latest rule is asked first."""

    def __init__(self, context: BrowserContext) -> None:
        self._context = context
        self._rules: list[InterceptionRule] = []
        self._is_listening = False
        self.get_credentials: Callable[[Params], Credentials | None] | None = None
        """Answers a `Fetch.authRequired` event. Chromium sends one only for a request that a rule has paused."""

    async def add(self, *rules: InterceptionRule) -> None:
        self._rules[:0] = rules
        if self._is_listening:
            await self._context.send_to_targets(self._iter_commands)
        elif rules:
            self._is_listening = True
            self._context.on("Fetch.requestPaused", self._on_paused)
            self._context.on("Fetch.authRequired", self._on_auth_required)
            await self._context.configure_targets(self._iter_commands)

    @contextlib.asynccontextmanager
    async def applying(self, rule: InterceptionRule) -> AsyncIterator[None]:
        try:
            await self.add(rule)
            yield
        finally:
            self._rules.remove(rule)
            for target in self._context.targets.values():  # not awaited, since the page may be unresponsive
                for command in self._iter_commands(target):
                    target.session.post(*command)

    def _iter_commands(self, target: Target) -> Iterator[Command]:
        if target.type != "worker":  # its requests are paused in the session of its frame
            patterns = [pattern for rule in self._rules for pattern in rule.patterns]
            params = {"patterns": patterns, "handleAuthRequests": self.get_credentials is not None}
            yield ("Fetch.enable", params) if patterns else ("Fetch.disable", {})

    def _on_paused(self, target: Target, event: Params) -> None:
        request = PausedRequest(target, event)
        if not any(rule.handle(request) for rule in self._rules):
            request.resume()

    def _on_auth_required(self, target: Target, event: Params) -> None:
        answer = {"response": "CancelAuth"}
        if self.get_credentials and (credentials := self.get_credentials(event)):
            answer = {"response": "ProvideCredentials", **asdict(credentials)}
        target.session.post(
            "Fetch.continueWithAuth", {"requestId": event["requestId"], "authChallengeResponse": answer}
        )


def _to_entries(headers: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in headers.items()]

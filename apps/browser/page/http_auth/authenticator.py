"""Answers HTTP authentication challenges, with a job's `auth` or with the credentials of a URL that it opens."""

from collections.abc import Iterable
from http import HTTPStatus

from apps.browser.cdp.connection import Params
from apps.browser.page.http_auth.challenges import build_authorization
from apps.browser.page.interception import InterceptionRule, Interceptor, PausedRequest
from apps.browser.page.request_options import add_https_origins, build_origin_patterns, get_origin
from apps.jobspec.attempt import AttemptSpec
from apps.jobspec.http_auth import Credentials, split_credentials


class Authenticator:
    def __init__(self, interceptor: Interceptor) -> None:
        self._interceptor = interceptor
        self._by_origin: dict[str, Credentials] = {}
        self._answered: set[str] = set()
        """The ids of the requests that have been given credentials. A second challenge means that they are wrong."""
        self._retries: dict[tuple[str, str], str] = {}
        """The Authorization header for each request that is about to be repeated, by its network id and URL."""
        self._user_changes: dict[str, str] = {}
        """The URLs that are about to be opened as another user than before, each with its credentials."""

    async def start(self, spec: AttemptSpec) -> None:
        if spec.work.auth:
            await self._add(spec.work.named_origins, spec.work.auth.get_credentials(spec.secrets))

    async def take_credentials(self, url: str) -> str:
        """Return a URL without its credentials, and use them for its origin from now on.

        A page cannot `fetch` a relative URL while its own URL has credentials.
        """
        bare_url, credentials = split_credentials(url)
        if credentials:
            origin = get_origin(bare_url)
            if self._by_origin.get(origin, credentials) != credentials:
                self._user_changes[bare_url.partition("#")[0]] = url
            await self._add([origin], credentials)
        return bare_url

    async def _add(self, origins: Iterable[str], credentials: Credentials) -> None:
        origins = add_https_origins(origins)
        new_origins = origins - self._by_origin.keys()
        self._by_origin |= dict.fromkeys(origins, credentials)
        if new_origins:
            self._interceptor.get_credentials = self._get_credentials
            responses = [pattern | {"requestStage": "Response"} for pattern in build_origin_patterns(new_origins)]
            # Pause every request, to cancel other origins' challenges. The full build would wait at a login prompt.
            await self._interceptor.add(InterceptionRule([{"urlPattern": "*"}, *responses], self._on_paused))

    def _get_credentials(self, event: Params) -> Credentials | None:
        challenge, request_id = event["authChallenge"], event["requestId"]
        if challenge.get("source") == "Proxy" or request_id in self._answered:
            return None
        if credentials := self._by_origin.get(get_origin(challenge["origin"])):
            self._answered.add(request_id)
        return credentials

    def _on_paused(self, paused: PausedRequest) -> bool:
        if paused.has_response:
            return self._retry_with_credentials(paused)
        if not paused.is_preflight and (authorization := self._retries.pop(_get_retry_key(paused), None)):
            self._answered.add(paused.event["requestId"])
            paused.set_headers({"Authorization": authorization})
        # Chromium sends an origin's cached credentials without being challenged, unless the request's URL has others.
        if paused.resource_type == "document" and (url := self._user_changes.pop(paused.url, None)):
            paused.set_url(url)
        return False

    def _retry_with_credentials(self, paused: PausedRequest) -> bool:
        """Answer a 401 for which Chromium asked for no credentials, by redirecting the request to its own URL.

        Chromium asks for none for a cross-site image, or for a cross-origin font, module or `fetch` without cookies.
        """
        event = paused.event
        if event.get("responseStatusCode") != HTTPStatus.UNAUTHORIZED or event["requestId"] in self._answered:
            return False
        if paused.is_preflight or not (credentials := self._by_origin.get(get_origin(paused.url))):
            return False
        headers = event.get("responseHeaders", [])
        challenges = [header["value"] for header in headers if header["name"].lower() == "www-authenticate"]
        url, _ = split_credentials(paused.url)
        if not (authorization := build_authorization(challenges, credentials, event["request"]["method"], url)):
            return False
        self._retries[_get_retry_key(paused)] = authorization
        paused.respond(HTTPStatus.TEMPORARY_REDIRECT, {"Location": paused.url})
        return True


def _get_retry_key(paused: PausedRequest) -> tuple[str, str]:
    return paused.event.get("networkId", ""), paused.url

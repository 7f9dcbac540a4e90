"""Keeps everything but static files from passing from one job to the next through a context's HTTP cache."""

import re
from http import HTTPStatus

from ada_url import URL

from apps.browser.cdp.connection import CdpSession
from apps.browser.cdp.network import Request
from apps.browser.page.asset_server import ORIGIN
from apps.browser.page.interception import InterceptionRule, PausedRequest
from apps.browser.page.request_options import get_origin
from apps.browser.page.tabs import Tabs
from apps.jobspec.http_auth import split_credentials
from apps.jobspec.work import Work

MAX_URLS = 200
MAX_STATIC_URLS = 10_000

_STATIC_TYPES = ("script", "stylesheet", "font", "image", "media", "texttrack", "manifest")
_CONSTANT_HEADERS = {"accept", "accept-encoding", "accept-language", "origin", "user-agent"}
"""These are the same in all of a context's requests that the memory cache would serve with one response."""
_CACHED_WITHOUT_HEADERS = (300, 301, 308, 410)


class CachedResponses:
    """Records the documents and data that the cache could serve to a later job without asking the site.

    CDP cannot remove one entry. So a later request for such a URL gets a header that bypasses the cache. Where that
    would not work, the whole cache is cleared.
    """

    def __init__(self) -> None:
        self.must_clear = False
        self.must_clear_memory = False
        """The renderer's memory cache has a submitted asset, or a file that varies. That cache ignores `Vary`."""
        self._urls: set[str] = set()
        self._static_urls: set[str] = set()

    def record(self, request: Request) -> None:
        varies_by = set(re.findall(r"[^\s,]+", request.response_headers.get("vary", "").lower())) - _CONSTANT_HEADERS
        is_file = request.resource_type not in ("document", "xhr", "fetch")
        self.must_clear_memory |= is_file and (bool(varies_by) or request.url.startswith(ORIGIN))
        if not (request.url.startswith("http") and _may_be_served_again(request)):
            return
        if _is_static_file(request) and len(self._static_urls) < MAX_STATIC_URLS:
            self._static_urls.add(request.url)
        elif _can_bypass_cache(request) and len(self._urls) < MAX_URLS:
            self._urls.add(request.url)
        else:
            self.must_clear = True

    def mark_cleared(self) -> None:
        if self.must_clear:
            self._urls, self._static_urls = set(), set()
        self.must_clear = self.must_clear_memory = False

    async def bypass(self, tabs: Tabs, work: Work) -> None:
        """Make a job's requests for the recorded URLs go to the site. A static file that it opens is a document too."""
        if work.block and self._static_urls:  # a file from the memory cache is not intercepted
            await clear_memory_cache(tabs.first.session)
        urls = self._urls | (self._static_urls & {_to_request_url(url) for _, url in work.urls})

        def add_header(paused: PausedRequest) -> bool:
            if not paused.has_response and paused.url in urls:
                paused.set_headers({"Cache-Control": "no-cache"})
            return False

        if patterns := [{"urlPattern": re.sub(r"[*?\\]", r"\\\g<0>", url)} for url in urls]:
            await tabs.interceptor.add(InterceptionRule(patterns, add_header))


async def clear_memory_cache(session: CdpSession) -> None:
    """Empty the renderer's own cache of files, as disabling the cache does."""
    for is_disabled in (True, False):
        await session.send("Network.setCacheDisabled", {"cacheDisabled": is_disabled})


def _to_request_url(url: str) -> str:
    return URL(split_credentials(url)[0]).href.partition("#")[0] if URL.can_parse(url) else url


def _get_directives(request: Request) -> dict[str, str]:
    """Return the response's Cache-Control directives. Of a repeated one, Chromium uses the first."""
    directives = re.split(r"[,\n]", request.response_headers.get("cache-control", "").lower())
    return {name: value for name, _, value in (directive.strip().partition("=") for directive in reversed(directives))}


def _may_be_served_again(request: Request) -> bool:
    directives, headers = _get_directives(request), request.response_headers
    if request.method != "GET" or "no-store" in directives:
        return False
    if "prefetch" in request.headers.get("sec-purpose", ""):  # it is used once, whatever its headers say
        return True
    if directives.get("no-cache") == "" or headers.get("pragma", "").lower() == "no-cache":
        return False
    if "stale-while-revalidate" in directives:
        return True
    if directives.get("max-age") == "0":
        return False
    if "max-age" in directives or headers.get("expires", "0") not in ("0", "-1"):
        return True
    is_cached_by_age = "last-modified" in headers and request.status < HTTPStatus.BAD_REQUEST
    return is_cached_by_age or request.status in _CACHED_WITHOUT_HEADERS


def _is_static_file(request: Request) -> bool:
    """A `private` file, such as an avatar, may depend on who is logged in."""
    if request.status >= HTTPStatus.BAD_REQUEST or "private" in _get_directives(request):
        return False
    if request.resource_type == "other":  # the full build requests a page's icon with this type
        return request.response_headers.get("content-type", "").startswith("image/")
    return request.resource_type in _STATIC_TYPES


def _can_bypass_cache(request: Request) -> bool:
    """The header would need a CORS preflight in another origin's request, and a renderer has its own cache of files."""
    if request.resource_type == "document":
        return True
    is_same_origin = request.frame is not None and get_origin(request.frame.url) == get_origin(request.url)
    return request.resource_type in ("xhr", "fetch") and is_same_origin

"""Rendering a page for a socket, through its ordinary view."""

import gzip
import io
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, cast
from urllib.parse import unquote

from django.contrib.auth.models import User
from django.contrib.messages.storage.cookie import CookieStorage
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.exception import convert_exception_to_response
from django.db import connection
from django.http import Http404, HttpRequest, HttpResponseBase
from django.urls import resolve

from apps.console.components.readings import Readings
from apps.console.components.rendering import LIVE_HEADER, PageResponse
from apps.console.live.audience import Audience


class PageURL(NamedTuple):
    """With scheme and host, since a page may spell out its own URL."""

    scheme: str
    host: str
    target: str


class Fragment(NamedTuple):
    gzipped_html: bytes | None
    """The HTML, compressed once for all its sockets. None if the address gave no live page."""
    status: int
    watches: frozenset[str]
    audience: Audience
    cpu_s: float
    waits_s: dict[str, float]
    """How long it waited for the database, by statement."""


def _time_query(waits_s: dict[str, float], execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
    idle_s = time.monotonic() - time.thread_time()
    try:
        return execute(sql, *rest)
    finally:
        waits_s[sql] += time.monotonic() - time.thread_time() - idle_s


def _build_request(address: PageURL, user: User) -> HttpRequest:
    """It has no cookie or session, so the user is all that could make one reader's page unlike another's."""
    path, _, query = address.target.partition("?")
    headers = [(b"host", address.host.encode()), (LIVE_HEADER.lower().encode(), b"1")]
    scope = {"method": "GET", "scheme": address.scheme, "path": unquote(path), "query_string": query}
    request = ASGIRequest(scope | {"headers": headers}, io.BytesIO())
    # Every reader has a role. To ask which would keep admins from sharing any page with others.
    vars(request).update(user=user, _can_view=True, _messages=CookieStorage(request))
    return request


def _call_view(request: HttpRequest) -> HttpResponseBase:
    match = request.resolver_match = resolve(request.path_info)
    if match.namespace != "admin" or match.url_name in ("login", "logout", "sso_start", "sso_callback"):
        raise Http404
    response: HttpResponseBase = match.func(request, *match.args, **match.kwargs)
    return response


def render(address: PageURL, user: User, readings: Readings | None = None) -> Fragment:
    began, audience, waits_s = time.thread_time(), Audience(user), defaultdict[str, float](float)
    request = _build_request(address, audience.stand_in())
    vars(request)["readings"] = {} if readings is None else readings
    with connection.execute_wrapper(partial(_time_query, waits_s)):
        response = cast(HttpResponseBase, convert_exception_to_response(_call_view)(request))
    with closing(response):
        packed, watches = None, frozenset[str]()
        # A refusal watches nothing, but must replace what its reader may no longer see.
        if isinstance(response, PageResponse) and (response.watches or response.status_code in (403, 404)):
            packed, watches = gzip.compress(response.content, compresslevel=3, mtime=0), response.watches
    return Fragment(packed, response.status_code, watches, audience, time.thread_time() - began, waits_s)

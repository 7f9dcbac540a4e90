"""Render a live page for one user by calling its ordinary view."""

import gzip
import io
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, cast
from urllib.parse import unquote

from django.contrib import admin
from django.contrib.auth.models import User
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.exception import convert_exception_to_response
from django.db import connection
from django.http import Http404, HttpRequest, HttpResponseBase
from django.urls import resolve

from apps.console.components.rendering import LIVE_HEADER, PageResponse


class PageURL(NamedTuple):
    """Includes the scheme and host, because some pages show absolute URLs."""

    scheme: str
    host: str
    target: str


class Fragment(NamedTuple):
    gzipped_html: bytes | None
    """None if the URL is not that of a live page, or the user has no role."""
    status: int
    watches: frozenset[str]
    cpu_s: float
    waits_s: dict[str, float]
    """The time spent waiting for the database, by SQL statement."""


def _time_query(waits_s: dict[str, float], execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
    idle_s = time.monotonic() - time.thread_time()
    try:
        return execute(sql, *rest)
    finally:
        waits_s[sql] += time.monotonic() - time.thread_time() - idle_s


def _build_request(url: PageURL, user: User) -> HttpRequest:
    """Build a GET request for the user. It passes through no middleware, so it has no session or messages."""
    path, _, query = url.target.partition("?")
    headers = [(b"host", url.host.encode()), (LIVE_HEADER.lower().encode(), b"1")]
    scope = {"method": "GET", "scheme": url.scheme, "path": unquote(path), "query_string": query}
    request = ASGIRequest(scope | {"headers": headers}, io.BytesIO())
    request.user = user
    return request


def _call_view(request: HttpRequest) -> HttpResponseBase:
    match = request.resolver_match = resolve(request.path_info)
    if match.namespace != "admin" or match.url_name in ("login", "logout", "sso_start", "sso_callback"):
        raise Http404
    response: HttpResponseBase = match.func(request, *match.args, **match.kwargs)
    return response


def render(url: PageURL, user: User) -> Fragment:
    cpu_before_s, waits_s = time.thread_time(), defaultdict[str, float](float)
    request = _build_request(url, user)
    with connection.execute_wrapper(partial(_time_query, waits_s)):
        response = cast(HttpResponseBase, convert_exception_to_response(_call_view)(request))
    with closing(response):
        gzipped_html, watches = None, frozenset[str]()
        # An error page watches nothing, but must replace content that the user may no longer see.
        if isinstance(response, PageResponse) and (response.watches or response.status_code in (403, 404)):
            gzipped_html, watches = gzip.compress(response.content, compresslevel=3, mtime=0), response.watches
    # The admin site redirects a user who has no role to the sign-in page.
    status = 403 if response.status_code == 302 and not admin.site.has_permission(request) else response.status_code
    return Fragment(gzipped_html, status, watches, time.thread_time() - cpu_before_s, waits_s)

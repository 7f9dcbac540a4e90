"""Render a console template as a full page, or as the fragment that a live page fetches."""

from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.contrib import admin
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.template.loader import render_to_string

View = Callable[..., HttpResponseBase]

LIVE_HEADER = "Loadline-Live"


class PageResponse(HttpResponse):
    watches: frozenset[str]
    """The topics after which a live page is rendered again. `apps.console.live.hub` describes them."""


def get_user(request: HttpRequest) -> User:
    assert isinstance(request.user, User)
    return request.user


def render(request: HttpRequest, template: str, title: str, *, status: int = 200, **context: Any) -> HttpResponse:
    if LIVE_HEADER in request.headers:
        # Leave out the layout, which would also consume a message meant for the next page. A WebSocket's request has
        # no CSRF cookie, so live.js fills in each form's token.
        context |= {"layout": "console/fragment.html", "csrf_token": "unset"}
    else:
        frame = {"layout": "console/layout.html", "csrf_cookie": settings.CSRF_COOKIE_NAME}
        context = admin.site.each_context(request) | frame | context
    page = render_to_string(f"console/{template}.html", context | {"title": title}, request)
    # A site can return a lone surrogate, which has no UTF-8 encoding.
    response = PageResponse(page.encode(errors="backslashreplace"), status=status)
    response.watches = frozenset(context.get("watches", "").split())
    return response

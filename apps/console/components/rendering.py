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
    """Types of event (`job`), single subjects (`job:ID`), any event (`*`), or the passing of time (`clock`)."""


def get_user(request: HttpRequest) -> User:
    assert isinstance(request.user, User)
    return request.user


def render(request: HttpRequest, template: str, title: str, *, status: int = 200, **context: Any) -> HttpResponse:
    if LIVE_HEADER in request.headers:
        # Without the frame, which would also use up a message that is meant for the next page. Without a token too,
        # since several sessions may get this rendering: the script gives each form its reader's own.
        context |= {"layout": "console/fragment.html", "csrf_token": "unset"}
    else:
        frame = {"layout": "console/layout.html", "csrf_cookie": settings.CSRF_COOKIE_NAME}
        context = admin.site.each_context(request) | frame | context
    page = render_to_string(f"console/{template}.html", context | {"title": title}, request)
    # A site can hand back half of a surrogate pair, which has no UTF-8 form.
    response = PageResponse(page.encode(errors="backslashreplace"), status=status)
    response.watches = frozenset(context.get("watches", "").split())
    return response

from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.template.loader import render_to_string

View = Callable[..., HttpResponseBase]


def actor(request: HttpRequest) -> User:
    assert isinstance(request.user, User)
    return request.user


def render(request: HttpRequest, template: str, title: str, *, status: int = 200, **context: Any) -> HttpResponse:
    if "Loadline-Live" in request.headers:
        # Without the frame, which would also use up a message that is meant for the next page.
        context["layout"] = "console/fragment.html"
    else:
        context = admin.site.each_context(request) | {"layout": "console/layout.html"} | context
    page = render_to_string(f"console/{template}.html", context | {"title": title}, request)
    # A site can hand back half of a surrogate pair, which has no UTF-8 form.
    return HttpResponse(page.encode(errors="backslashreplace"), status=status)

"""The base viewset, URL lookup patterns and helpers that the views share."""

from collections.abc import Callable
from typing import Annotated, Any

from django.contrib.auth.models import User
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from pydantic import Field
from rest_framework import viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.approval_requests import MAX_COMMENT_LENGTH
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Invalid, NotFound

NAME_REGEX = "[^/]+"
"""DRF's default lookup pattern stops at a dot, which names may contain."""
ID_REGEX = "[0-9]{1,18}"
Comment = Annotated[str, Field(max_length=MAX_COMMENT_LENGTH)]


# For rows that a function serializes. This has no docstring, since subclasses would inherit it in the OpenAPI schema.
class BaseViewSet(viewsets.GenericViewSet):
    lookup_value_regex = ID_REGEX

    def get_page(self) -> list[Any]:
        return list(self.paginate_queryset(self.filter_queryset(self.get_queryset())) or [])

    def list_response(self, serialize: Callable[[Any], Any]) -> Response:
        return self.get_paginated_response([serialize(row) for row in self.get_page()])


def get_user(request: Request) -> User:
    assert isinstance(request.user, User)
    return request.user


def post_action(*, detail: bool = True, url_path: str | None = None, **schema: Any) -> Callable[[Any], Any]:
    """Declare a viewset's POST action. `schema` holds the arguments of `extend_schema`."""
    # The list's filter backend would reject the action's own query parameters, such as `reason`.
    route = action(methods=["post"], filter_backends=[], detail=detail, url_path=url_path)
    return lambda method: extend_schema(**schema)(route(method))


def get_by_name_or_404(rows: QuerySet[Any], name: str) -> Any:
    try:
        return get_by_name(rows, name)
    except Invalid as refusal:
        raise NotFound(str(refusal)) from None

"""The base viewset, URL lookup patterns and helpers that the views share."""

from collections.abc import Callable
from typing import Annotated, Any

from django.contrib.auth.models import User
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from pydantic import BaseModel, Field
from rest_framework import viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.parsers import parse_body, parse_query, require_empty_request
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
        return self.get_paginated_response([_to_data(serialize(row)) for row in self.get_page()])


# Lists and retrieves rows as `report`. The two descriptions are for the OpenAPI schema.
class ReportViewSet(BaseViewSet):
    serialize: Callable[..., Any]
    list_description: str | None = None
    retrieve_description: str

    def __init_subclass__(cls, report: type[BaseModel], serialize: Callable[[Any], Any] | None = None) -> None:
        """A subclass passes `serialize` or defines it as a method. One that defines `list` documents it there."""
        if serialize:
            cls.serialize = staticmethod(serialize)
        extend_schema_view(retrieve=extend_schema(responses=report, description=cls.retrieve_description))(cls)
        if cls.list_description:
            extend_schema_view(list=extend_schema(responses=report, description=cls.list_description))(cls)

    def list(self, request: Request) -> Response:
        return self.list_response(self.serialize)

    def retrieve(self, request: Request, **lookup: str) -> Response:
        return Response(_to_data(self.serialize(self.get_object())))

    def call_service(self, service: Callable[..., Any], body: type[BaseModel] | None = None) -> Response:
        """Call `service(user, row, **body)` for the row in the URL, and respond with that row."""
        if body:
            parse_query(self.request)
        else:
            require_empty_request(self.request)
        row = self.get_object()
        service(get_user(self.request), row, **(parse_body(body, self.request).model_dump() if body else {}))
        return Response(_to_data(self.serialize(row)))


def _to_data(document: Any) -> Any:
    return document.model_dump(mode="json", by_alias=True) if isinstance(document, BaseModel) else document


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

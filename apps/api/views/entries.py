"""What the resources of policy share. Their bodies are the entries of a policy file."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.db.models import QuerySet
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_view
from rest_framework import viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.authentication import actor
from apps.api.views.fleet import NAME
from apps.browser.order import MB
from apps.configuration.editing import name_field
from apps.configuration.entries.fields import as_name
from apps.configuration.kinds import KINDS, Kind
from apps.core.errors import ConfirmationRequired, Invalid, NotFound, TooLarge
from apps.core.lookup import named
from apps.jobs.request import parse_json

REASON = OpenApiParameter("reason", str, description="Why, for the log.")
CONFIRM = OpenApiParameter("confirm", bool, description="Confirms less isolation, or a revoked approval's return.")
_LARGEST_MB = 2


def parameters(request: Request, *known: str) -> dict[str, str]:
    """A misspelt one is an error: without its `profile`, a request would forget every session."""
    for name, value in request.query_params.items():
        if name not in known:
            raise Invalid(f"Unknown parameter. This request takes: {', '.join(known)}.", name[:100])
        if not value and name != "reason":
            raise Invalid("Must not be empty.", name)
    return request.query_params.dict()


class EntryViewSet(viewsets.GenericViewSet):
    kind: Kind[Any]
    lookup_field, lookup_value_regex = "name", NAME

    @property
    def ordering(self) -> list[str]:
        return [name_field(self.kind.model)]

    def get_queryset(self) -> QuerySet[Any]:
        return self.kind.rows()

    def get_object(self) -> Any:
        try:
            return named(self.kind.rows(), as_name(self.kwargs["name"]), field=name_field(self.kind.model))
        except Invalid as refusal:
            raise NotFound(str(refusal)) from None

    def list(self, request: Request) -> Response:
        page = self.paginate_queryset(self.filter_queryset(self.get_queryset())) or []
        return self.get_paginated_response([self.kind.describe_for(actor(request), row) for row in page])

    def retrieve(self, request: Request, name: str) -> Response:
        return Response(self.kind.describe_for(actor(request), self.get_object()))

    def create(self, request: Request) -> Response:
        return self._write(request, 201, self.kind.create)

    def partial_update(self, request: Request, name: str) -> Response:
        return self._write(request, 200, self.kind.update, self.get_object())

    def destroy(self, request: Request, name: str) -> Response:
        self.kind.delete(actor(request), self.get_object(), **parameters(request, "reason"))
        return Response(status=204)

    def _write(self, request: Request, status: int, write: Callable[..., Any], *row: Any) -> Response:
        asked = parameters(request, "confirm", "reason")
        if (confirm := asked.pop("confirm", "false").lower()) not in ("true", "false"):
            raise Invalid("Must be true or false.", "confirm")
        if len(request.body) > _LARGEST_MB * MB:
            raise TooLarge(f"An entry is past the limit of {_LARGEST_MB} MB.")
        try:
            saved = write(actor(request), *row, parse_json(request.body or b"{}"), confirmed=confirm == "true", **asked)
        except ConfirmationRequired as refusal:
            refusal.faults += ConfirmationRequired("Send it again with `?confirm=true`.").faults
            raise
        return Response(self.kind.describe_for(actor(request), saved), status=status)


View = TypeVar("View", bound=type[EntryViewSet])


def serves(key: str) -> Callable[[View], View]:
    """Binds a view to its kind, and describes it with that kind's entry."""
    entry: Any = KINDS[key].entry
    describe = extend_schema_view(
        list=extend_schema(responses=entry),
        retrieve=extend_schema(responses=entry),
        create=extend_schema(request=entry, responses={201: entry}, parameters=[CONFIRM, REASON]),
        partial_update=extend_schema(
            request=entry,
            responses=entry,
            parameters=[CONFIRM, REASON],
            description="A field left out keeps its value, `name` too. A null puts it back to its default.",
        ),
        destroy=extend_schema(responses={204: None}, parameters=[REASON]),
    )

    def bind(view: View) -> View:
        view.kind = KINDS[key]
        describe(view)
        return view

    return bind

"""The base viewset for policy resources. Their request and response bodies are the entries of a policy file."""

from collections.abc import Callable
from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_view
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.parsers import REASON, parse_confirm_and_reason, parse_query
from apps.api.views.base import NAME_REGEX, BaseViewSet, get_by_name_or_404, get_user
from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.fields import as_name
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.core.db.name_lookup import get_name_field
from apps.core.errors import TooLarge
from apps.core.units import MB
from apps.jobs.admission.job_json import parse_json

CONFIRM = OpenApiParameter("confirm", bool, description="Confirms less isolation, or a revoked approval's return.")
_MAX_BODY_MB = 2


class EntryViewSet(BaseViewSet):
    kind: EntryKind[Any]
    ordering: list[str]
    lookup_field, lookup_value_regex = "name", NAME_REGEX

    def __init_subclass__(cls, key: str, response_schema: Any = None) -> None:
        """Set the entry kind with this key, and its OpenAPI schema. Responses are entries by default."""
        cls.kind = ENTRY_KINDS[key]
        cls.ordering = [get_name_field(cls.kind.model)]
        entry: Any = cls.kind.entry
        response_schema = response_schema or entry
        extend_schema_view(
            list=extend_schema(responses=response_schema),
            retrieve=extend_schema(responses=response_schema),
            create=extend_schema(request=entry, responses={201: response_schema}, parameters=[CONFIRM, REASON]),
            partial_update=extend_schema(
                request=entry,
                responses=response_schema,
                parameters=[CONFIRM, REASON],
                description="A field left out keeps its value, `name` too. A null puts it back to its default.",
            ),
            destroy=extend_schema(responses={204: None}, parameters=[REASON]),
        )(cls)

    def get_queryset(self) -> QuerySet[Any]:
        return self.kind.get_queryset()

    def get_object(self) -> Any:
        return get_by_name_or_404(self.get_queryset(), as_name(self.kwargs["name"]))

    def serialize(self, row: Any) -> dict[str, Any]:
        return self.kind.to_entry_for(get_user(self.request), row)

    def parse_entry(self, request: Request, row: Any = None) -> Any:
        return parse_json(request.body or b"{}")

    def list(self, request: Request) -> Response:
        return self.list_response(self.serialize)

    def retrieve(self, request: Request, name: str) -> Response:
        return Response(self.serialize(self.get_object()))

    def create(self, request: Request) -> Response:
        return self._write(request, 201, self.kind.create)

    def partial_update(self, request: Request, name: str) -> Response:
        return self._write(request, 200, self.kind.update, self.get_object())

    def destroy(self, request: Request, name: str) -> Response:
        self.kind.delete(get_user(request), self.get_object(), **parse_query(request, "reason"))
        return Response(status=204)

    def _write(self, request: Request, status: int, write: Callable[..., Any], *row: Any) -> Response:
        confirmed, reason = parse_confirm_and_reason(request)
        if len(request.body) > _MAX_BODY_MB * MB:
            raise TooLarge(f"An entry is past the limit of {_MAX_BODY_MB} MB.")
        saved = write(get_user(request), *row, self.parse_entry(request, *row), confirmed=confirmed, reason=reason)
        return Response(self.serialize(saved), status=status)

"""Cursor pagination for every list endpoint."""

from typing import Any

from django.core.exceptions import ValidationError
from django.db import DataError
from django.db.models import QuerySet
from rest_framework import exceptions
from rest_framework.pagination import CursorPagination
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.db.plan_cache import no_prepared_statements
from apps.core.errors import Invalid


class ListPagination(CursorPagination):
    page_size = 50
    page_size_query_param = "limit"
    max_page_size = 500

    def get_ordering(self, request: Request, queryset: QuerySet, view: Any) -> tuple[str, ...]:
        return tuple(getattr(view, "ordering", ["-id"]))

    def get_page_size(self, request: Request) -> int:
        limit = request.query_params.get("limit", str(self.page_size))
        if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= self.max_page_size):
            raise Invalid(f"Must be a whole number from 1 to {self.max_page_size}.", "limit")
        return int(limit)

    def paginate_queryset(self, queryset: QuerySet, request: Request, view: Any = None) -> list[Any] | None:
        try:
            with no_prepared_statements():
                return super().paginate_queryset(queryset, request, view)
        except (exceptions.NotFound, ValidationError, ValueError, DataError):
            raise Invalid("This is not a cursor that `next` gave.", "cursor") from None

    def get_paginated_response(self, data: Any) -> Response:
        return Response({"results": data, "next": self.get_next_link()})

    def get_paginated_response_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        next_url = {"type": ["string", "null"], "format": "uri"}
        return {"type": "object", "required": ["results", "next"], "properties": {"results": schema, "next": next_url}}

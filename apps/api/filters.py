"""Query filters that several resources share."""

from typing import Any

import django_filters as filters
from django.db.models import QuerySet
from django_filters.rest_framework import DjangoFilterBackend
from rest_framework.request import Request

from apps.core.errors import Invalid


def strict_boolean_filter(field: str, lookup: str, true: str, false: str) -> filters.Filter:
    """Return a filter that rejects anything but `true` and `false`. BooleanFilter ignores invalid values."""
    choices = [("true", true), ("false", false)]
    return filters.TypedChoiceFilter(field, lookup, choices=choices, coerce=lambda text: text == "true")


class WithClassFilterSet(filters.FilterSet):
    """Renames the filter `class_` to `class`, a keyword in Python."""

    @classmethod
    def get_filters(cls) -> dict[str, filters.Filter]:
        return {name.removesuffix("_"): declared for name, declared in super().get_filters().items()}


class ClassFilters(WithClassFilterSet):
    class_ = filters.CharFilter("workload_class__name")


class ClassRegionReleaseFilters(ClassFilters):
    region = filters.CharFilter("region__name")
    release = filters.CharFilter("release__name")


class StrictFilterBackend(DjangoFilterBackend):
    """Reject unknown query parameters. Ignoring a misspelt filter would return every row."""

    def filter_queryset(self, request: Request, queryset: QuerySet, view: Any) -> Any:
        filterset = self.get_filterset_class(view, queryset)
        known = [*(filterset.base_filters if filterset else ()), "cursor", "limit"]
        for name in request.query_params:
            if name not in known:
                raise Invalid(f"Unknown parameter. This list takes: {', '.join(known)}.", name[:100])
        return super().filter_queryset(request, queryset, view)

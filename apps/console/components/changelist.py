"""Filters and pagination for list pages."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from django.contrib import messages
from django.contrib.admin import SimpleListFilter
from django.contrib.admin.views.main import PAGE_VAR, ChangeList
from django.db.models import Choices, Model, Q, QuerySet
from django.http import HttpRequest

from apps.console.components.rendering import LIVE_HEADER
from apps.core.db.name_lookup import get_name_field
from apps.core.db.plan_cache import no_prepared_statements
from apps.policies.models import WorkloadClass

_MAX_PAGES = 200
"""PostgreSQL reads every row before an OFFSET, and a live page repeats its query."""


def choice_filter(name: str, options: Callable[[], Iterable[tuple[str, Any]]], where: Callable[[str], Q]) -> type:
    class Choice(SimpleListFilter):
        title = name.replace("_", " ")
        parameter_name = name

        def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
            return []  # Django calls this eagerly, and a live page never shows the choices

        @cached_property
        def available_choices(self) -> list[tuple[str, Any]]:
            return list(options())

        def has_output(self) -> bool:
            return True

        def queryset(self, request: HttpRequest, queryset: QuerySet) -> QuerySet:
            if not (value := self.value()):
                return queryset
            return queryset.filter(where(value)) if value in dict(self.available_choices) else queryset.none()

    return Choice


def state_filter(states: type[Choices]) -> type:
    return enum_filter("state", states)


def enum_filter(name: str, enum: type[Choices], field: str = "") -> type:
    return choice_filter(name, lambda: enum.choices, lambda value: Q(**{field or name: value}))


def name_filter(name: str, model: type[Model], relation: str = "") -> type:
    """Return a filter that chooses one of a model's rows by its name."""
    field = get_name_field(model)
    rows = model._default_manager.order_by(field)
    return choice_filter(
        name,
        lambda: rows.values_list(field, field),
        # Filtering by id, not by a join, lets PostgreSQL use an index that begins with the id.
        lambda value: Q(**{relation or name: rows.filter(**{field: value}).values_list("pk", flat=True).first()}),
    )


def condition_filter(name: str, conditions: dict[str, Q]) -> type:
    options = [(key, key.replace("_", " ").capitalize()) for key in conditions]
    return choice_filter(name, lambda: options, conditions.__getitem__)


CLASS_FILTER = name_filter("class", WorkloadClass, "workload_class")


class UncountedChangeList(ChangeList):
    """A ChangeList that never runs COUNT. It reads one extra row to find out whether there is a next page."""

    def get_ordering(self, request: HttpRequest, queryset: QuerySet) -> list[Any]:
        return list(self.model_admin.get_ordering(request))

    def get_results(self, request: HttpRequest) -> None:
        number, size = min(max(self.page_num, 1), _MAX_PAGES), self.list_per_page
        with no_prepared_statements():
            rows = list(self.queryset[(number - 1) * size : number * size + 1])
        self.result_list = rows[:size]
        self.previous_url = number > 1 and self.get_query_string({PAGE_VAR: number - 1})
        self.next_url = len(rows) > size and number < _MAX_PAGES and self.get_query_string({PAGE_VAR: number + 1})
        # A live fragment shows no messages, so the message would appear on whichever page is opened next.
        if len(rows) > size and not self.next_url and LIVE_HEADER not in request.headers:
            messages.info(request, f"A list ends after {_MAX_PAGES} pages. Filter or search to reach the rest.")

"""The base class of the console's model admins."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, ClassVar

from django.contrib import admin, messages
from django.contrib.admin.utils import label_for_field
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils.text import capfirst
from django.views.decorators.http import require_http_methods

from apps.console.components import cells
from apps.console.components.changelist import UncountedChangeList
from apps.console.components.forms import ConsoleForm, handle_form
from apps.console.components.rendering import View, get_user, render
from apps.core.errors import NotFound
from apps.core.rendering.sections import Button, Row, Section, Table
from apps.core.states import State

READ_METHODS = ("GET", "HEAD")
FORM_METHODS = ("GET", "HEAD", "POST")
POST_ONLY = ("POST",)


def get_admin(model: type[Model]) -> "ConsoleAdmin":
    model_admin = admin.site.get_model_admin(model)
    assert isinstance(model_admin, ConsoleAdmin)
    return model_admin


def related_table(model: type[Model], title: str, where: Q, limit: int | None = None, **options: Any) -> Table:
    """Return a table of a model's matching rows, with the columns and order of its list page."""
    model_admin = get_admin(model)
    rows = model_admin.get_rows().filter(where).order_by(*model_admin.ordering)
    return model_admin.build_table(title, rows[:limit], **options)


def redirect_to(request: HttpRequest, target: Model | str, success_message: str = "") -> HttpResponse:
    """Redirect to a row's page or to a URL, which then shows the message."""
    if success_message:
        messages.success(request, success_message)
    return redirect(target if isinstance(target, str) else cells.object_url(target))


def handle_action(
    request: HttpRequest, row: Model, form: ConsoleForm, action: Callable[..., object], **page: Any
) -> HttpResponse:
    """Serve a form that calls `action(user, row, **cleaned_data)`, and then redirects to the row's page.

    `page` may have a `success_message`, another `success_url`, and the arguments of `render_form`.
    """
    message, url = page.pop("success_message", ""), page.pop("success_url", "")

    def act(form: ConsoleForm) -> HttpResponse:
        action(get_user(request), row, **form.cleaned_data)
        return redirect_to(request, url or row, message)

    return handle_form(request, form, act, crumbs=get_admin(type(row)).crumbs(row), **page)


class ConsoleAdmin(admin.ModelAdmin):
    """A list page and a detail page for a model. Django's add, change, delete and history views are not served."""

    actions = None
    list_per_page = 50
    ordering: ClassVar[list[str]] = ["-id"]
    empty_message: ClassVar[str]
    """Shown for an empty list. It says what to do next."""
    watches: ClassVar[str]
    """The event types, separated by spaces, after which live pages of this model are rendered again."""
    detail_watches: ClassVar[str | None] = None
    """Those of a detail page, if they differ. `{pk}` stands for the row's primary key."""
    deferred_fields: ClassVar[Sequence[str]] = ()
    states: ClassVar[type[State]]

    def state(self, row: Any, /) -> str:
        return cells.state(self.states(row.state))

    def get_sections(self, user: User, row: Any) -> Iterable[Section]:
        raise NotImplementedError

    def get_buttons(self, user: User, row: Any) -> Iterable[Button]:
        return ()

    def get_list_buttons(self, user: User) -> Iterable[Button]:
        return ()

    def prepare_rows(self, rows: Sequence[Any]) -> None:
        """Attach data that the columns need, fetched for all the rows at once."""

    def get_rows(self) -> QuerySet:
        rows: QuerySet = self.model._default_manager.defer(*self.deferred_fields)
        return rows.select_related(*self.list_select_related) if isinstance(self.list_select_related, list) else rows

    def get_queryset(self, request: HttpRequest) -> QuerySet:
        return self.get_rows()

    def get_title(self, row: Any) -> str:
        return str(row)

    def get_watches(self, row: Any) -> str:
        return self.watches if self.detail_watches is None else self.detail_watches.format(pk=row.pk)

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        # Django allows a lookup on any column, and `?result__contains=` would reveal what a page hides.
        return lookup in {getattr(spec, "parameter_name", None) for spec in self.list_filter}

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Django's model permissions are not used. This saves the queries that ChangeList would make for them."""
        return False

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[UncountedChangeList]:
        return UncountedChangeList

    def path(self, pattern: str, name: str, view: View, methods: Sequence[str] = FORM_METHODS) -> URLPattern:
        """Return a URL pattern for a view. If the pattern has `<pk>`, the view receives that row instead of the key."""

        def with_row(request: HttpRequest, **parts: Any) -> HttpResponseBase:
            rows = [self._get_row_or_404(request, parts.pop("pk"))] if "pk" in parts else []
            return view(request, *rows, **parts)

        protected: View = self.admin_site.admin_view(require_http_methods(list(methods))(with_row))
        return path(pattern, protected, name=f"{self.opts.app_label}_{self.opts.model_name}_{name}")

    def action_path(self, name: str, action: Callable[[User, Any], object]) -> URLPattern:
        """Return a URL pattern for a POST that calls `action(user, row)` with no form, and returns to the row."""

        def view(request: HttpRequest, row: Model) -> HttpResponse:
            action(get_user(request), row)
            return redirect_to(request, row)

        return self.path(f"<pk>/{name}/", name, view, POST_ONLY)

    def get_extra_urls(self) -> list[URLPattern]:
        return []

    def get_urls(self) -> list[URLPattern]:
        return [
            self.path("", "changelist", self.list_view, READ_METHODS),
            *self.get_extra_urls(),
            self.path("<pk>/", "change", self.detail_view, READ_METHODS),
        ]

    def _get_row_or_404(self, request: HttpRequest, pk: str) -> Model:
        try:
            row: Model = self.get_queryset(request).get(pk=pk)
        except (self.model.DoesNotExist, ValidationError, ValueError):
            raise NotFound(f"There is no such {self.opts.verbose_name}.") from None
        return row

    def crumbs(self, *rows: Model) -> list[tuple[str, str]]:
        """Return the text and URL of each breadcrumb."""
        list_page = capfirst(str(self.opts.verbose_name_plural)), cells.url(self.model)
        return [list_page, *((self.get_title(row), cells.object_url(row)) for row in rows)]

    def build_table(self, title: str, rows: Iterable[Model], *, empty: str = "", without: Sequence[str] = ()) -> Table:
        """Return a table of rows with this admin's list columns, for use on any page."""
        rows = list(rows)
        self.prepare_rows(rows)
        columns = [name for name in map(str, self.list_display) if name not in without]
        return Table(
            title,
            [capfirst(str(label_for_field(name, self.model, self))) for name in columns],
            [Row(row.pk, [self._render_cell(row, name) for name in columns]) for row in rows],
            empty or self.empty_message,
        )

    def _render_cell(self, row: Model, name: str) -> object:
        if name == "__str__":
            return cells.link(row)
        if column := getattr(self, name, None):
            return column(row)
        field, value = row._meta.get_field(name), getattr(row, name)
        if field.is_relation:
            return cells.link(value)
        if isinstance(value, datetime):
            return cells.timestamp(value)
        return cells.link(row) if name == self.list_display[0] else cells.plain(value)

    def list_view(self, request: HttpRequest) -> HttpResponse:
        changelist: Any = self.get_changelist_instance(request)
        has_filter = any(spec.value() for spec in changelist.filter_specs)
        is_filtered = bool(changelist.query or changelist.previous_url or has_filter)
        empty = "Nothing matches. Clear the search and the filters to see everything." if is_filtered else ""
        return render(
            request,
            "list",
            capfirst(str(self.opts.verbose_name_plural)),
            changelist=changelist,
            is_filtered=is_filtered,
            section=self.build_table("", changelist.result_list, empty=empty),
            buttons=list(self.get_list_buttons(get_user(request))),
            watches=self.watches,
        )

    def detail_view(self, request: HttpRequest, row: Model) -> HttpResponse:
        return render(
            request,
            "detail",
            self.get_title(row),
            crumbs=self.crumbs(),
            sections=list(self.get_sections(get_user(request), row)),
            buttons=list(self.get_buttons(get_user(request), row)),
            watches=self.get_watches(row),
        )

"""The base admin for a kind of policy entry. All its writes go through the entry's `EntryKind`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from django.contrib.auth.models import User
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.console.components import cells
from apps.console.components.forms import ReasonForm, handle_form
from apps.console.components.rendering import get_user
from apps.console.entry_forms import summaries
from apps.console.entry_forms.base import EntryForm, EntryFormConfig
from apps.console.entry_forms.schema_fields import flatten_values
from apps.console.pages.base_admin import ConsoleAdmin, handle_action, redirect_to
from apps.console.pages.event_admin import history_table
from apps.core.db.name_lookup import get_name_field
from apps.core.rendering.sections import Banner, Button, Facts, Section
from apps.core.states import Colour
from apps.policies import permissions


@dataclass
class CollapsedSection(Section):
    template = "console/sections/collapsed.html"
    values: Mapping[str, object]
    code: str = ""


class EntryAdmin(EntryFormConfig, ConsoleAdmin):
    entry_form: ClassVar[type[EntryForm]] = EntryForm
    search_fields = ["name"]
    search_help_text = "Name"
    ordering = ["name"]

    @property
    def is_editable(self) -> bool:
        return any(path not in self.immutable_fields for labels in self.layout.values() for path in labels)

    def get_rows(self) -> QuerySet:
        return self.kind.get_queryset()

    def get_sections(self, user: User, row: Any) -> Iterator[Section]:
        values = flatten_values(self.kind.entry, self.kind.to_entry_for(user, row))
        for title, labels in self.get_layout(row).items():
            paths = [path for path in labels if path in values]
            documents = [path for path in paths if path in summaries.BY_FIELD and values[path]]
            facts = {labels[path]: self._format_value(path, values[path]) for path in paths if path not in documents}
            for path in documents:
                summary = summaries.BY_FIELD[path](values[path])
                yield Facts(title, summary.facts | facts, summary.footer)
                if not summary.is_complete:
                    yield CollapsedSection(f"{title} as JSON", {}, cells.as_json(values[path]))
            if facts and not documents:
                yield (CollapsedSection if title in self.collapsed_groups else Facts)(title, facts)
        yield from self.get_related_sections(user, row)
        yield self.get_history(row)

    def _format_value(self, path: str, value: Any) -> str:
        if not (model := self.references.get(path)):
            return cells.plain(value)
        names = value if isinstance(value, list) else [value]
        rows = model._default_manager.in_bulk(names, field_name=get_name_field(model))
        return cells.links(rows[name] for name in names if name in rows)

    def get_related_sections(self, user: User, row: Any) -> Iterable[Section]:
        return ()

    def get_history(self, row: Any) -> Section:
        return history_table(self.kind.subject, row, "History")

    def get_list_buttons(self, user: User) -> Iterator[Button]:
        if self.kind.can_create(user):
            yield Button(f"Add {self.opts.verbose_name}", cells.url(self.model, "add"), style="primary")

    def get_buttons(self, user: User, row: Any) -> Iterator[Button]:
        if self.is_editable and self.kind.can_change(user, row):
            yield Button("Edit", cells.object_url(row, "edit"), style="primary")
        if self.kind.can_delete(user, row):
            yield Button("Delete", cells.object_url(row, "delete"), style="danger")

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.path("add/", "add", self.add),
            *([self.path("<pk>/edit/", "edit", self.edit)] if self.is_editable else []),
            self.path("<pk>/delete/", "delete", self.delete),
        ]

    def get_edit_notice(self, row: Any) -> Banner | None:
        return None

    def add(self, request: HttpRequest) -> HttpResponse:
        can_create = self.kind.can_create(get_user(request))
        permissions.require(can_create, f"You may not add {self.opts.verbose_name_plural}.")
        return self._save(request, None, f"Add {self.opts.verbose_name}", crumbs=self.crumbs())

    def edit(self, request: HttpRequest, row: Model) -> HttpResponse:
        can_change = self.kind.can_change(get_user(request), row)
        permissions.require(can_change, f"This is for {self.kind.changed_by} to change.")
        return self._save(request, row, "Edit", crumbs=self.crumbs(row), notice=self.get_edit_notice(row))

    def _save(self, request: HttpRequest, row: Model | None, title: str, **page: Any) -> HttpResponse:
        def save(form: EntryForm) -> HttpResponse:
            saved = form.save()
            return redirect_to(request, form.next or saved, f"Saved the {self.opts.verbose_name} {saved}.")

        return handle_form(request, self.entry_form(request, self, row), save, title=title, button="Save", **page)

    def delete(self, request: HttpRequest, row: Model) -> HttpResponse:
        what = f"the {self.opts.verbose_name} {row}"
        permissions.require(self.kind.can_delete(get_user(request), row), f"You may not delete {what}.")
        notice = Banner(f"Delete {what}?", "This cannot be undone. Its history stays in the log.", Colour.WARNING)
        done = {"success_message": f"Deleted {what}.", "success_url": cells.url(self.model)}
        return handle_action(request, row, ReasonForm(request), self.kind.delete, title="Delete", notice=notice, **done)

"""The form that creates or changes one policy entry."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from django import forms
from django.core import signing
from django.db.models import Model
from django.http import HttpRequest

from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.fields import FlatValues, unflatten
from apps.console.components import cells
from apps.console.components.forms import ConsoleForm, get_next_url, reason_field
from apps.console.components.rendering import get_user
from apps.console.entry_forms.schema_fields import build_field, flatten_values, get_field_schemas
from apps.core.errors import ConfirmationRequired, Invalid, Refusal


class EntryFormConfig:
    """The attributes of an `EntryAdmin` that configure its form."""

    kind: ClassVar[EntryKind[Any]]
    layout: ClassVar[dict[str, dict[str, str]]]
    """Field labels by path, grouped under titles. The form and the detail page both use it."""
    immutable_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that can be set only when the entry is created."""
    extra_help: ClassVar[dict[str, str]] = {}
    """Help text to append to the schema's description, by field path."""
    collapsed_groups: ClassVar[dict[str, str]] = {}
    """The groups that start collapsed, each with a short description."""

    @property
    def references(self) -> Mapping[str, type[Model]]:
        """The model whose rows a field chooses from, by field path."""
        return self.kind.references

    def get_layout(self, row: Any) -> dict[str, dict[str, str]]:
        """Return the part of `layout` that applies to a row."""
        return self.layout


class Fieldset(NamedTuple):
    title: str
    description: str
    fields: list[forms.BoundField]
    is_open: bool


class EntryForm(ConsoleForm):
    """A form that carries its initial values in a signed field, and saves only the fields that differ from them."""

    page_template = "entry_form"

    def __init__(self, request: HttpRequest, config: EntryFormConfig, row: Model | None) -> None:
        self.config, self.row, self.user = config, row, get_user(request)
        self.schemas = get_field_schemas(config.kind.entry)
        self.risks: list[str] = []
        self.next, self.collapsed_groups = get_next_url(request), dict(config.collapsed_groups)
        self.focused_field = request.GET.get("field", "")
        """The field to focus, from the `field` query parameter."""
        self.current = self.get_defaults()
        if row:
            self.current = flatten_values(config.kind.entry, config.kind.to_entry_for(self.user, row))
        super().__init__(request)
        self.initial = self._load_signed_initial() if self.is_bound else self.current
        layout = config.get_layout(row) if row else config.layout
        self.layout = {title: list(labels) for title, labels in layout.items()}
        for path, label in (item for labels in layout.values() for item in labels.items()):
            schema = self.schemas[path]
            description = f"{schema.get('description', '')} {config.extra_help.get(path, '')}".strip()
            self.fields[path] = build_field(schema | {"description": description}, label, config.references.get(path))
            self.fields[path].disabled = row is not None and path in config.immutable_fields
        if row is None:
            self.fields["name"] = forms.CharField(help_text="It never changes.")
            next(iter(self.layout.values())).insert(0, "name")
        self.fields["reason"] = reason_field()

    def get_defaults(self) -> FlatValues:
        return {path: schema.get("default") for path, schema in self.schemas.items()}

    @property
    def signed_initial(self) -> str:
        return signing.dumps(self.initial, salt=self.config.kind.key, compress=True)

    def _load_signed_initial(self) -> FlatValues:
        try:
            values: FlatValues = signing.loads(self.data.get("shown", ""), salt=self.config.kind.key)
        except signing.BadSignature:
            raise Invalid("The form is incomplete. Open it again.") from None
        return values

    def groups(self) -> Iterator[Fieldset]:
        """Yield the field groups. A link to a field opens only its group, and a changed or invalid one is open."""
        if focused := self.fields.get(self.focused_field):
            widget = focused.widget.widgets[0] if isinstance(focused.widget, forms.MultiWidget) else focused.widget
            widget.attrs["autofocus"] = not self.is_bound
        touched = {*self.errors, *self.changed_data} if self.is_bound else set()
        for title, paths in self.layout.items():
            is_wanted = self.focused_field in paths if focused else title not in self.collapsed_groups
            is_open = is_wanted or not touched.isdisjoint(paths)
            yield Fieldset(title, self.collapsed_groups.get(title, ""), [self[path] for path in paths], is_open)

    def get_changes(self) -> FlatValues:
        # In an entry, null means the field's default.
        edited = {path: self.cleaned_data[path] for path in self.changed_data if path in self.schemas}
        return {path: None if value == "" else value for path, value in edited.items()}

    def save(self) -> Any:
        changes = self.get_changes()
        if self.row:
            self._check_concurrent_edit(changes)
        # A confirmation covers exactly these changes, and not others that are typed after it was requested.
        self.confirmation = hashlib.sha256(json.dumps(changes).encode()).hexdigest()
        options = {"confirmed": self.data.get("confirmed") == self.confirmation, "reason": self.cleaned_data["reason"]}
        if self.row:
            return self.config.kind.update(self.user, self.row, unflatten(changes), **options)
        return self.config.kind.create(self.user, unflatten(changes), **options)

    def _check_concurrent_edit(self, changes: FlatValues) -> None:
        for path, value in changes.items():
            # A write-only value, such as a subscription's secret, cannot be compared.
            if (stored := self.current.get(path, value)) not in (self.initial.get(path), value):
                self.initial[path] = stored
                message = f"Someone has changed this to {cells.plain(stored)} meanwhile. Save again to replace that."
                raise Invalid(message, *path.split("."))

    def add_refusal(self, refusal: Refusal) -> None:
        super().add_refusal(refusal)
        if isinstance(refusal, ConfirmationRequired):
            self.risks = [fault.message for fault in refusal.faults]

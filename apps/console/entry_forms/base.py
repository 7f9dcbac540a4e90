"""The form that creates or changes one policy entry."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol
from urllib.parse import quote

from django import forms
from django.core import signing
from django.db.models import Model
from django.http import HttpRequest

from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.fields import MASK, FlatValues, unflatten
from apps.console.components import cells
from apps.console.components.forms import ConsoleForm, get_next_url, reason_field, secret_field
from apps.console.components.rendering import get_user
from apps.console.entry_forms.schema_fields import build_field, flatten_values, get_field_schemas
from apps.core.errors import ConfirmationRequired, Invalid, Refusal
from apps.egress.proxy_url import parse_proxy


class EntryFormConfig(Protocol):
    """The attributes of an `EntryAdmin` that configure its form."""

    kind: ClassVar[EntryKind[Any]]
    layout: ClassVar[dict[str, dict[str, str]]]
    """Field labels by path, grouped under titles. The form and the detail page both use it."""
    immutable_fields: ClassVar[tuple[str, ...]]
    """Fields that can be set only when the entry is created."""
    extra_help: ClassVar[dict[str, str]]
    """Help text to append to the schema's description, by field path."""
    folded: ClassVar[dict[str, str]]
    """The groups that start collapsed, each with a short description."""

    @property
    def references(self) -> Mapping[str, type[Model]]: ...

    def get_layout(self, row: Any) -> dict[str, dict[str, str]]:
        """Return the part of `layout` that applies to a row."""


class FieldGroup(NamedTuple):
    title: str
    about: str
    fields: list[forms.BoundField]
    is_open: bool


class EntryForm(ConsoleForm):
    """A form that carries its initial values in a signed field, and saves only the fields that differ from them."""

    page_template = "entry_form"

    def __init__(self, request: HttpRequest, page: EntryFormConfig, row: Model | None) -> None:
        self.page, self.row, self.user = page, row, get_user(request)
        self.risks: list[str] = []
        self.next, self.folded = get_next_url(request), dict(page.folded)
        self.linked = request.GET.get("field", "")
        """The field to focus, from the `field` query parameter."""
        self.current = (
            flatten_values(page.kind.entry, page.kind.to_entry_for(self.user, row)) if row else self.get_defaults()
        )
        super().__init__(request)
        self.initial = self._load_signed_initial() if self.is_bound else self.current
        layout = page.get_layout(row) if row else page.layout
        self.layout = {title: list(labels) for title, labels in layout.items()}
        for path, label in (item for labels in layout.values() for item in labels.items()):
            schema = get_field_schemas(page.kind.entry)[path]
            description = f"{schema.get('description', '')} {page.extra_help.get(path, '')}".strip()
            self.fields[path] = build_field(schema | {"description": description}, label, page.references.get(path))
            self.fields[path].disabled = row is not None and path in page.immutable_fields
        if row is None:
            self.fields["name"] = forms.CharField(help_text="It never changes.")
            next(iter(self.layout.values())).insert(0, "name")
        self.fields["reason"] = reason_field()

    def get_defaults(self) -> FlatValues:
        return {path: schema.get("default") for path, schema in get_field_schemas(self.page.kind.entry).items()}

    @property
    def shown(self) -> str:
        return signing.dumps(self.initial, salt=self.page.kind.key, compress=True)

    def _load_signed_initial(self) -> FlatValues:
        try:
            values: FlatValues = signing.loads(self.data.get("shown", ""), salt=self.page.kind.key)
        except signing.BadSignature:
            raise Invalid("The form is incomplete. Open it again.") from None
        return values

    def groups(self) -> Iterator[FieldGroup]:
        """Yield the groups of fields, each marked as open or collapsed.

        A link to one field opens only that field's group. A group with a changed or invalid field is always open.
        """
        if linked := self.fields.get(self.linked):
            widget = linked.widget
            (widget.widgets[0] if isinstance(widget, forms.MultiWidget) else widget).attrs[
                "autofocus"
            ] = not self.is_bound
        touched = {*self.errors, *self.changed_data} if self.is_bound else set()
        for title, paths in self.layout.items():
            is_wanted = self.linked in paths if linked else title not in self.folded
            is_open = is_wanted or not touched.isdisjoint(paths)
            yield FieldGroup(title, self.folded.get(title, ""), [self[path] for path in paths], is_open)

    def get_changes(self) -> FlatValues:
        # In an entry, null means the field's default.
        edited = {
            path: self.cleaned_data[path]
            for path in self.changed_data
            if path in get_field_schemas(self.page.kind.entry)
        }
        return {path: None if value == "" else value for path, value in edited.items()}

    def save(self) -> Any:
        changes = self.get_changes()
        if self.row:
            self._check_concurrent_edit(changes)
        # A confirmation covers exactly these changes, and not others that are typed after it was requested.
        self.confirmation = hashlib.sha256(json.dumps(changes).encode()).hexdigest()
        options = {"confirmed": self.data.get("confirmed") == self.confirmation, "reason": self.cleaned_data["reason"]}
        if self.row:
            return self.page.kind.update(self.user, self.row, unflatten(changes), **options)
        return self.page.kind.create(self.user, unflatten(changes), **options)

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


class RouteForm(EntryForm):
    """A route's form, with separate fields for the proxy's credentials so that a password needs no URL escaping."""

    def __init__(self, request: HttpRequest, page: EntryFormConfig, row: Model | None) -> None:
        super().__init__(request, page, row)
        self.fields["proxy_user"] = forms.CharField(label="Proxy user", required=False)
        self.fields["proxy_user"].widget.attrs["autocomplete"] = "off"
        self.fields["proxy_password"] = secret_field(
            "Proxy password", required=False, help_text="Stored encrypted, and never shown."
        )
        self.layout["Proxy"][1:1] = ["proxy_user", "proxy_password"]

    def get_changes(self) -> FlatValues:
        url, user, password = (self.cleaned_data[name] for name in ("proxy", "proxy_user", "proxy_password"))
        if not (user or password):
            return super().get_changes()
        if not (user and password):
            raise Invalid("Give both a user and a password, or neither.", "proxy_password")
        credentials = f"{quote(user, safe='')}:{quote(password, safe='')}"
        return super().get_changes() | {"proxy": url.replace(f"{MASK}@", "").replace("://", f"://{credentials}@", 1)}

    def clear_secrets(self) -> None:
        typed = self.data.get("proxy", "").strip()
        if not typed or typed == self.initial.get("proxy"):
            return
        data: Any = self.data
        try:
            proxy = parse_proxy(typed)
        except ValueError:
            # An unparsable URL may contain a password anywhere. Keep a stub, because saving an empty one would make the
            # route direct.
            data["proxy"] = "http://"
            return
        if proxy.password:
            data["proxy"], data["proxy_user"] = proxy.address, proxy.username

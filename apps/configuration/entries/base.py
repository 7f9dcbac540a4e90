"""The base class that validates, authorises, saves and logs policy entries, for files, the API and the console."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from django.contrib.auth.models import User
from django.db import models, transaction
from pydantic import ValidationError

from apps.configuration.entries import changes
from apps.configuration.entries.changes import EntryChange, PolicyEdit, ReferenceToRefusedEntry
from apps.configuration.entries.fields import FlatValues, PolicyEntry, as_name, unflatten
from apps.core.db.name_lookup import get_name_field
from apps.core.errors import Conflict, ErrorDetail, FieldPath, Invalid, NotFound, Refusal
from apps.jobspec.validation import list_faults
from apps.policies import audit, permissions

M = TypeVar("M", bound=models.Model)
_MAX_NAMES_SHOWN = 5


class EntryKind(Generic[M]):
    """A kind of policy entry, such as routes or classes.

    Saving has three phases: `save_row`, `log_and_link` and `apply_access_changes`. The entries of a file may refer to
    each other, so each phase runs for all of them before the next begins.
    """

    key: str
    """The key of its list in a policy file."""
    subject: str
    """The prefix of its events' kinds."""
    model: type[M]
    entry: type[PolicyEntry]
    columns: ClassVar[Mapping[str, str]] = {}
    """The model field for each path that is stored unchanged, or as a foreign key if it is in `references` too."""
    references: ClassVar[Mapping[str, type[models.Model]]] = {}
    """The fields that refer to entries which must exist before this one is written."""
    private: ClassVar[tuple[str, ...]] = ()
    """The fields that only users who may change the row can read."""
    built_in: ClassVar[tuple[str, ...]] = ()
    changed_by = "an admin"

    def can_create(self, user: User) -> bool:
        return permissions.is_admin(user)

    def can_change(self, user: User, row: M) -> bool:
        return permissions.is_admin(user)

    def can_delete(self, user: User, row: M) -> bool:
        return permissions.is_admin(user) and not self.is_built_in(row)

    def is_built_in(self, row: M) -> bool:
        return str(row) in self.built_in

    def get_queryset(self) -> models.QuerySet[M]:
        """Return the rows, with the relations that `to_entry` reads."""
        rows = self.model._default_manager.order_by(get_name_field(self.model))
        foreign_keys = [column for path, column in self.columns.items() if path in self.references]
        return rows.select_related(*foreign_keys) if foreign_keys else rows

    def to_entry(self, row: M) -> dict[str, Any]:
        """Return the row as an entry, with secrets masked. Use `to_entry_for` for anything that a user sees."""
        return unflatten({path: self.mask_value(path, value) for path, value in self.get_stored_values(row).items()})

    def to_entry_for(self, user: User, row: M) -> dict[str, Any]:
        hidden = self.private if self.private and not self.can_change(user, row) else ()
        return {name: value for name, value in self.to_entry(row).items() if name not in hidden}

    @transaction.atomic
    def create(self, actor: User, data: Any, *, confirmed: bool = False, reason: str = "") -> M:
        """Create the entry. Raise Conflict if the name is taken."""
        return self.save(PolicyEdit(actor, reason), data, confirmed=confirmed, must_be_new=True)

    @transaction.atomic
    def update(self, actor: User, row: M, data: Any, *, confirmed: bool = False, reason: str = "") -> M:
        """Update an existing row. The data may omit the name."""
        edit = PolicyEdit(actor, reason)
        name = str(self._lock_row(row, no_key=True))
        if isinstance(data, dict) and self.get_entry_name(data := {"name": name} | data) != name:
            raise Invalid("A name never changes. Create another entry instead.", "name")
        return self.save(edit, data, confirmed=confirmed)

    @transaction.atomic
    def delete(self, actor: User, row: M, *, reason: str = "") -> None:
        edit = PolicyEdit(actor, reason)
        row = self._lock_row(row, no_key=False)
        if self.is_built_in(row) and permissions.is_admin(edit.actor):
            raise Conflict(f"{self._label(row)} is built in, and cannot be deleted.")
        permissions.require(self.can_delete(edit.actor, row), f"{self._label(row)} is not for {actor} to delete.")
        if uses := list(_describe_references(row)):
            raise Conflict(f"{self._label(row)} is still used by {'; '.join(uses)}.")
        as_created = EntryChange(self.key, str(row), row, True, {}, {}, self.get_stored_values(row))
        fields = {path: {"from": diff["to"], "to": None} for path, diff in self._diff_for_log(as_created).items()}
        audit.log(f"{self.subject}.deleted", row, edit.actor, edit.reason, changes=fields)
        row.delete()

    def save(self, edit: PolicyEdit, data: Any, *, confirmed: bool, must_be_new: bool = False) -> M:
        """Run all three phases for one entry, in the transaction of `edit`."""
        change = self.save_row(edit, data, must_be_new=must_be_new)
        self.log_and_link(edit, change)
        self.apply_access_changes(edit, change)
        if not confirmed:
            changes.require_confirmation([change], "This needs confirmation.")
        return self.get_queryset().get(pk=change.row.pk)

    def save_row(self, edit: PolicyEdit, data: Any, *, must_be_new: bool = False) -> EntryChange:
        """Validate the entry, check the user's permissions and write the row."""
        entry = self._parse_entry(edit, data)
        row = self.get_queryset().filter(**{get_name_field(self.model): entry.name}).first()
        provided = self.get_provided_values(entry)
        if row is None or must_be_new:
            permissions.require(self.can_create(edit.actor), f"{edit.actor} may not create {self.key}.", "name")
        if row and must_be_new:
            raise Conflict(f"{self._label(row)} exists already.", "name")
        # Check permission before comparing values, or the response would reveal whether a guessed secret is right.
        if row and (secret_paths := self.get_secret_paths(provided)):
            self._require_can_change(edit, row, secret_paths[0])
        before = self.get_stored_values(row) if row else self.get_default_values(edit, entry)
        change = EntryChange(self.key, entry.name, row, row is None, provided, before, before.copy())
        change.after |= {path: value for path, value in provided.items() if path in before}
        self.normalize(change)
        if change.changed:
            if row:
                self._require_can_change(edit, row, change.changed[0])
            self.validate(edit, change)
            change.row = row or self.model(**{get_name_field(self.model): entry.name})
            for path, column in self.columns.items():
                value, related = change.after[path], self.references.get(path)
                setattr(change.row, column, edit.find(related, value, path) if related and value else value)
            self.write(edit, change)
            change.fields = self._diff_for_log(change)
        return change

    def log_and_link(self, edit: PolicyEdit, change: EntryChange) -> None:
        if change.changed:
            action = "created" if change.is_new else "changed"
            audit.log(f"{self.subject}.{action}", change.name, edit.actor, edit.reason, changes=change.fields)
        self.link(edit, change)

    def get_entry_name(self, data: Any) -> str:
        return as_name(data.get("name")) if isinstance(data, dict) else ""

    def _parse_entry(self, edit: PolicyEdit, data: Any) -> PolicyEntry:
        field_faults: list[ErrorDetail] = []
        try:
            entry = self.entry.model_validate(data)
        except ValidationError as error:
            field_faults = list_faults(error, data)
        refusals: list[Refusal] = [Invalid.of(field_faults)] if field_faults else []
        refers_to_refused = False
        for model, name, place in self._iter_references(data):
            try:
                if not any(fault.place == place[: len(fault.place)] for fault in field_faults):
                    edit.find(model, name, *place)
            except Invalid as refusal:
                refusals.append(refusal)
            except ReferenceToRefusedEntry:
                refers_to_refused = True
        if refusals or refers_to_refused:
            raise changes.merge_refusals(refusals) if refusals else ReferenceToRefusedEntry
        return entry

    def _iter_references(self, data: Any) -> Iterator[tuple[type[models.Model], str, FieldPath]]:
        for field, model in self.references.items():
            if isinstance(data, dict) and isinstance(value := data.get(field), list):
                yield from ((model, as_name(name), (field, index)) for index, name in enumerate(value))
            elif isinstance(data, dict) and value is not None:
                yield model, as_name(value), (field,)

    def _diff_for_log(self, change: EntryChange) -> dict[str, dict[str, Any]]:
        return {
            path: {
                "from": None if change.is_new else self.format_for_log(change.name, path, change.before[path]),
                "to": self.format_for_log(change.name, path, change.after[path]),
            }
            for path in change.changed
            if path != "name" and not (change.is_new and change.after[path] in (None, "", []))
        }

    def _lock_row(self, row: M, *, no_key: bool) -> M:
        if stored := self.model._default_manager.select_for_update(no_key=no_key).filter(pk=row.pk).first():
            return stored
        raise NotFound(f"{self._label(row)} has been deleted.")

    def _require_can_change(self, edit: PolicyEdit, row: M, path: str) -> None:
        message = f"{self._label(row)} is for {self.changed_by} to change."
        permissions.require(self.can_change(edit.actor, row), message, *path.split("."))

    def _label(self, row: M) -> str:
        return f"The {self.model._meta.verbose_name} {row}"

    # Hooks for subclasses.

    def get_stored_values(self, row: M) -> FlatValues:
        """Return every field of the row, including secrets."""
        values = {"name": row} | {path: getattr(row, column) for path, column in self.columns.items()}
        return {path: str(value) if isinstance(value, models.Model) else value for path, value in values.items()}

    def get_default_values(self, edit: PolicyEdit, entry: PolicyEntry) -> FlatValues:
        return self.entry(name=entry.name).flatten()

    def get_provided_values(self, entry: PolicyEntry) -> FlatValues:
        return entry.flatten(only_provided=True)

    def get_secret_paths(self, provided: FlatValues) -> list[str]:
        """Return the provided fields whose stored values not everyone may know."""
        return [path for path in self.private if path in provided]

    def mask_value(self, path: str, value: Any) -> Any:
        return value

    def format_for_log(self, name: str, path: str, value: Any) -> Any:
        """Return the value for the event log, with a fingerprint in place of whatever is private or masked."""
        if value and path in self.private:
            return audit.fingerprint(f"{self.subject} {name}", value)
        masked = self.mask_value(path, value)
        return value if masked == value else f"{masked} {audit.fingerprint(f'{self.subject} {name}', value)}"

    def normalize(self, change: EntryChange) -> None:
        """Convert `change.after` to the form in which it is stored."""

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        """Check the rules that involve several fields, or the user."""

    def write(self, edit: PolicyEdit, change: EntryChange) -> None:
        change.row.save()

    def link(self, edit: PolicyEdit, change: EntryChange) -> None:
        """Do the work that needs every other entry to be written. This runs even if no field has changed."""

    def apply_access_changes(self, edit: PolicyEdit, change: EntryChange) -> None:
        """Apply explicit approvals and roles. This runs last, so that they override the other entries' defaults."""


class ClassOwnedKind(EntryKind[M]):
    """A kind whose rows belong to a workload class. That class's owner may create, change and delete them."""

    changed_by = "its class's owner or an admin"

    def can_create(self, user: User) -> bool:
        return permissions.is_admin(user) or (user.is_active and user.owned_classes.exists())

    def can_change(self, user: User, row: Any) -> bool:
        return permissions.can_manage(user, row.workload_class)

    def can_delete(self, user: User, row: M) -> bool:
        return self.can_change(user, row)


def _describe_references(row: models.Model) -> Iterator[str]:
    """Describe the rows that prevent a deletion. Django's own check would load every job of a class."""
    for relation in row._meta.get_fields(include_hidden=True):
        if isinstance(relation, models.ManyToOneRel) and relation.on_delete is models.PROTECT:
            model: Any = relation.related_model
            referrers = model._default_manager.filter(**{relation.field.name: row})
            if count := referrers.count():
                noun = model._meta.verbose_name if count == 1 else model._meta.verbose_name_plural
                names = ", ".join(map(str, referrers[:_MAX_NAMES_SHOWN])) + (", …" if count > _MAX_NAMES_SHOWN else "")
                yield f"{count} {noun} ({names})"

"""The one way that policy is written, from a file, the API or the console."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from django.contrib.auth.models import User
from django.db import models, transaction
from pydantic import ValidationError

from apps.browser.validation import faults
from apps.configuration.editing import Change, Edit, NamesRefusedEntry, name_field, together, unconfirmed
from apps.configuration.entries.fields import Entry, Values, as_name, nested
from apps.core.errors import Conflict, Fault, Invalid, NotFound, Place, Refusal
from apps.policies import access, audit

M = TypeVar("M", bound=models.Model)
_NAMES_SHOWN = 5


class Kind(Generic[M]):
    key: str
    """Its list in a policy file."""
    subject: str
    """Its events begin with this."""
    model: type[M]
    entry: type[Entry]
    columns: ClassVar[Mapping[str, str]] = {}
    """The paths that are stored as they are, each with its column."""
    references: ClassVar[Mapping[str, type[models.Model]]] = {}
    """The fields that name entries which must exist before this one is written."""
    private: ClassVar[tuple[str, ...]] = ()
    """The fields that only those who may change the row can read."""
    built_in: ClassVar[tuple[str, ...]] = ()
    changed_by = "an admin"

    def can_create(self, user: User) -> bool:
        return access.is_admin(user)

    def can_change(self, user: User, row: M) -> bool:
        return access.is_admin(user)

    def can_delete(self, user: User, row: M) -> bool:
        return access.is_admin(user) and str(row) not in self.built_in

    def rows(self) -> models.QuerySet[M]:
        """With all that `describe` reads."""
        return self.model._default_manager.order_by(name_field(self.model))

    def describe(self, row: M) -> dict[str, Any]:
        """The row as an entry, without secrets. Show a user `describe_for`."""
        return nested({path: self.masked(path, value) for path, value in self.stored(row).items()})

    def describe_for(self, user: User, row: M) -> dict[str, Any]:
        hidden = self.private if self.private and not self.can_change(user, row) else ()
        return {name: value for name, value in self.describe(row).items() if name not in hidden}

    @transaction.atomic
    def save(self, actor: User, data: Any, *, confirmed: bool = False, reason: str = "") -> M:
        """Creates or updates by name."""
        return self._save(Edit(actor, reason), data, confirmed, must_be_new=False)

    @transaction.atomic
    def create(self, actor: User, data: Any, *, confirmed: bool = False, reason: str = "") -> M:
        """As `save`, but a name that is taken is a Conflict."""
        return self._save(Edit(actor, reason), data, confirmed, must_be_new=True)

    @transaction.atomic
    def update(self, actor: User, row: M, data: Any, *, confirmed: bool = False, reason: str = "") -> M:
        """As `save`, for a row that is at hand. The data needs no name."""
        edit = Edit(actor, reason)
        name = str(self._locked(row, no_key=True))
        if isinstance(data, dict) and self.name_in(data := {"name": name} | data) != name:
            raise Invalid("A name never changes. Create another entry instead.", "name")
        return self._save(edit, data, confirmed, must_be_new=False)

    @transaction.atomic
    def delete(self, actor: User, row: M, *, reason: str = "") -> None:
        edit = Edit(actor, reason)
        row = self._locked(row, no_key=False)
        if str(row) in self.built_in and access.is_admin(edit.actor):
            raise Conflict(f"{self._the(row)} is built in, and cannot be deleted.")
        access.require(self.can_delete(edit.actor, row), f"{self._the(row)} is not for {actor} to delete.")
        if uses := list(_uses(row)):
            raise Conflict(f"{self._the(row)} is still used by {'; '.join(uses)}.")
        last = Change(self.key, str(row), row, True, {}, {}, self.stored(row))
        fields = {path: {"from": it["to"], "to": None} for path, it in self._fields(last).items()}
        audit.log(f"{self.subject}.deleted", row, edit.actor, edit.reason, changes=fields)
        row.delete()

    def _save(self, edit: Edit, data: Any, confirmed: bool, must_be_new: bool) -> M:
        change = self.begin(edit, data, must_be_new=must_be_new)
        self.finish(edit, change)
        self.decide(edit, change)
        if change.risks and not confirmed:
            raise unconfirmed(change.risks, "This needs confirmation.")
        return self.rows().get(pk=change.row.pk)

    def begin(self, edit: Edit, data: Any, *, must_be_new: bool = False) -> Change:
        """Writes the row. Entries of a file may name each other, so all begin before any finishes."""
        entry = self._validated(edit, data)
        row = self.rows().filter(**{name_field(self.model): entry.name}).first()
        given = self.given(entry)
        if row is None or must_be_new:
            access.require(self.can_create(edit.actor), f"{edit.actor} may not create {self.key}.", "name")
        if row and must_be_new:
            raise Conflict(f"{self._the(row)} exists already.", "name")
        # Refused before it is compared, or the answer would tell whether a guess is right.
        if row and (guessed := self.guessed(given)):
            self._require_change(edit, row, guessed[0])
        before = self.stored(row) if row else self.defaults(edit, entry)
        change = Change(self.key, entry.name, row, row is None, given, before, before.copy())
        change.after |= {path: value for path, value in given.items() if path in before}
        self.complete(change)
        if change.changed:
            if row:
                self._require_change(edit, row, change.changed[0])
            self.check(edit, change)
            change.row = row or self.model(**{name_field(self.model): entry.name})
            for path, column in self.columns.items():
                setattr(change.row, column, change.after[path])
            self.write(edit, change)
            change.fields = self._fields(change)
        return change

    def finish(self, edit: Edit, change: Change) -> None:
        if change.changed:
            what = "created" if change.is_new else "changed"
            audit.log(f"{self.subject}.{what}", change.name, edit.actor, edit.reason, changes=change.fields)
        self.link(edit, change)

    def name_in(self, data: Any) -> str:
        return as_name(data.get("name")) if isinstance(data, dict) else ""

    def _validated(self, edit: Edit, data: Any) -> Entry:
        found: list[Fault] = []
        try:
            entry = self.entry.model_validate(data)
        except ValidationError as error:
            found = faults(error, data)
        refusals: list[Refusal] = [Invalid.of(found)] if found else []
        waits = False
        for model, name, place in self._named_in(data):
            try:
                if not any(fault.place == place[: len(fault.place)] for fault in found):
                    edit.find(model, name, *place)
            except Invalid as refusal:
                refusals.append(refusal)
            except NamesRefusedEntry:
                waits = True
        if refusals or waits:
            raise together(refusals) if refusals else NamesRefusedEntry
        return entry

    def _named_in(self, data: Any) -> Iterator[tuple[type[models.Model], str, Place]]:
        for field, model in self.references.items():
            if isinstance(data, dict) and isinstance(value := data.get(field), list):
                yield from ((model, as_name(name), (field, at)) for at, name in enumerate(value))
            elif isinstance(data, dict) and value is not None:
                yield model, as_name(value), (field,)

    def _fields(self, change: Change) -> dict[str, dict[str, Any]]:
        return {
            path: {
                "from": None if change.is_new else self.logged(change.name, path, change.before[path]),
                "to": self.logged(change.name, path, change.after[path]),
            }
            for path in change.changed
            if path != "name" and not (change.is_new and change.after[path] in (None, "", []))
        }

    def _locked(self, row: M, *, no_key: bool) -> M:
        if stored := self.model._default_manager.select_for_update(no_key=no_key).filter(pk=row.pk).first():
            return stored
        raise NotFound(f"{self._the(row)} has been deleted.")

    def _require_change(self, edit: Edit, row: M, path: str) -> None:
        message = f"{self._the(row)} is for {self.changed_by} to change."
        access.require(self.can_change(edit.actor, row), message, *path.split("."))

    def _the(self, row: M) -> str:
        return f"The {self.model._meta.verbose_name} {row}"

    # What each kind fills in.

    def stored(self, row: M) -> Values:
        """Every field, secrets too."""
        return {"name": str(row)} | {path: getattr(row, column) for path, column in self.columns.items()}

    def defaults(self, edit: Edit, entry: Entry) -> Values:
        return self.entry(name=entry.name).flat()

    def given(self, entry: Entry) -> Values:
        return entry.flat(only_given=True)

    def guessed(self, given: Values) -> list[str]:
        """The given fields whose stored value not everyone may know."""
        return [path for path in self.private if path in given]

    def masked(self, path: str, value: Any) -> Any:
        return value

    def logged(self, name: str, path: str, value: Any) -> Any:
        return audit.fingerprint(f"{self.subject} {name}", value) if value and path in self.private else value

    def complete(self, change: Change) -> None:
        """Brings `after` to the form in which it is stored."""

    def check(self, edit: Edit, change: Change) -> None:
        """Judges what no single field can tell."""

    def write(self, edit: Edit, change: Change) -> None:
        change.row.save()

    def link(self, edit: Edit, change: Change) -> None:
        """What needs every other entry to be written. It runs also if no field has changed."""

    def decide(self, edit: Edit, change: Change) -> None:
        """What the user said outright, which comes after all that other entries do by default."""


def _uses(row: models.Model) -> Iterator[str]:
    """Counts them: Django's own check would load every job of a class."""
    for relation in row._meta.get_fields(include_hidden=True):
        if isinstance(relation, models.ManyToOneRel) and relation.on_delete is models.PROTECT:
            model: Any = relation.related_model
            users = model._default_manager.filter(**{relation.field.name: row})
            if count := users.count():
                words = model._meta.verbose_name if count == 1 else model._meta.verbose_name_plural
                names = ", ".join(map(str, users[:_NAMES_SHOWN])) + (", …" if count > _NAMES_SHOWN else "")
                yield f"{count} {words} ({names})"

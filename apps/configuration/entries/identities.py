from django.contrib.auth.models import User
from django.db.models import QuerySet
from pydantic import Field

from apps.configuration.editing import Change, Edit
from apps.configuration.entries.fields import Entry, Name, Values
from apps.configuration.entries.kind import Kind
from apps.core.errors import Invalid
from apps.identities import credentials
from apps.identities.models import Identity
from apps.policies import access
from apps.policies.models import WorkloadClass


class IdentityEntry(Entry):
    """One authorised account. Its session and secrets are never part of an entry."""

    class_: Name = Field(default_factory=str, alias="class")
    """The class whose jobs use it. It is required at first, and never changes."""


class Identities(Kind[Identity]):
    key, subject, model, entry = "identities", "identity", Identity, IdentityEntry
    references = {"class": WorkloadClass}
    changed_by = "its class's owner or an admin"

    def can_create(self, user: User) -> bool:
        return access.is_admin(user) or (user.is_active and user.owned_classes.exists())

    def can_change(self, user: User, row: Identity) -> bool:
        return access.can_manage(user, row.workload_class)

    def can_delete(self, user: User, row: Identity) -> bool:
        return self.can_change(user, row)

    def rows(self) -> QuerySet[Identity]:
        return super().rows().select_related("workload_class")

    def stored(self, row: Identity) -> Values:
        return {"name": row.name, "class": row.workload_class.name}

    def check(self, edit: Edit, change: Change) -> None:
        if not change.is_new:
            raise Invalid("An identity's class never changes: that would hand its login to other people.", "class")
        if not change.after["class"]:
            raise Invalid("This field is required.", "class")

    def write(self, edit: Edit, change: Change) -> None:
        change.row.workload_class = edit.find(WorkloadClass, change.after["class"], "class")
        credentials.require_manager(edit.actor, change.row, "class")
        change.row.save()

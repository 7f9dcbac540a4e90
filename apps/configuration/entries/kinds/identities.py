"""Validate and save identities."""

from django.contrib.auth.models import User
from django.db.models import QuerySet
from pydantic import Field

from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit
from apps.configuration.entries.fields import FlatValues, Name, PolicyEntry
from apps.core.errors import Invalid
from apps.identities import credentials
from apps.identities.models import Identity
from apps.policies import permissions
from apps.policies.models import WorkloadClass


class IdentityEntry(PolicyEntry):
    """One authorised account. Its session and secrets are never part of an entry."""

    class_: Name = Field(default_factory=str, alias="class")
    """The class whose jobs use it. It is required at first, and never changes."""


class IdentityKind(EntryKind[Identity]):
    key, subject, model, entry = "identities", "identity", Identity, IdentityEntry
    references = {"class": WorkloadClass}
    changed_by = "its class's owner or an admin"

    def can_create(self, user: User) -> bool:
        return permissions.is_admin(user) or (user.is_active and user.owned_classes.exists())

    def can_change(self, user: User, row: Identity) -> bool:
        return permissions.can_manage(user, row.workload_class)

    def can_delete(self, user: User, row: Identity) -> bool:
        return self.can_change(user, row)

    def get_queryset(self) -> QuerySet[Identity]:
        return super().get_queryset().select_related("workload_class")

    def get_stored_values(self, row: Identity) -> FlatValues:
        return {"name": row.name, "class": row.workload_class.name}

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        if not change.is_new:
            raise Invalid("An identity's class never changes: that would hand its login to other people.", "class")
        if not change.after["class"]:
            raise Invalid("This field is required.", "class")

    def write(self, edit: PolicyEdit, change: EntryChange) -> None:
        change.row.workload_class = edit.find(WorkloadClass, change.after["class"], "class")
        credentials.require_manager(edit.actor, change.row, "class")
        change.row.save()

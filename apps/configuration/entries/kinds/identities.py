"""Validate and save identities."""

from pydantic import Field

from apps.configuration.entries.base import ClassOwnedKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit
from apps.configuration.entries.fields import Name, PolicyEntry
from apps.core.errors import Invalid
from apps.identities import credentials
from apps.identities.models import Identity
from apps.policies.models import WorkloadClass


class IdentityEntry(PolicyEntry):
    """One authorised account. Its session, secrets and client certificates are never part of an entry."""

    class_: Name = Field(default_factory=str, alias="class")
    """The class whose jobs use it. It is required at first, and never changes."""


class IdentityKind(ClassOwnedKind[Identity]):
    key, subject, model, entry = "identities", "identity", Identity, IdentityEntry
    columns = {"class": "workload_class"}
    references = {"class": WorkloadClass}

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        if not change.is_new:
            raise Invalid("An identity's class never changes: that would hand its login to other people.", "class")
        if not change.after["class"]:
            raise Invalid("This field is required.", "class")

    def write(self, edit: PolicyEdit, change: EntryChange) -> None:
        credentials.require_manager(edit.actor, change.row, "class")
        change.row.save()

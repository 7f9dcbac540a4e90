"""Validate and save provider groups, which map groups at the sign-on provider to roles."""

from typing import Annotated

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from pydantic import Field

from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit
from apps.configuration.entries.fields import FlatValues, Name, PolicyEntry, SingleLine
from apps.configuration.entries.kinds.users import RoleName, get_submits_to_classes
from apps.core.auth import accounts
from apps.policies import permissions, sso_users
from apps.policies.models import ProviderGroup

_ACTION = "change the roles that groups give"


class ProviderGroupEntry(PolicyEntry):
    """A group at the sign-on provider, and the roles of the people in it."""

    value: Annotated[SingleLine, Field(min_length=1, max_length=1000)] | None = None
    """The group exactly as the provider sends it, such as a path or an id. By default, the entry's name."""
    roles: list[RoleName] = []
    submits_to: Annotated[list[Name], Field(max_length=1000)] = []
    """The classes that take their jobs."""


class ProviderGroupKind(EntryKind[ProviderGroup]):
    key, subject, model, entry = "provider_groups", "provider_group", ProviderGroup, ProviderGroupEntry
    columns = {"value": "value", "roles": "roles"}

    def get_queryset(self) -> QuerySet[ProviderGroup]:
        return sso_users.get_provider_groups()

    def get_stored_values(self, row: ProviderGroup) -> FlatValues:
        return super().get_stored_values(row) | {"submits_to": sorted(target.name for target in row.submits_to.all())}

    def normalize(self, change: EntryChange) -> None:
        change.after |= {field: sorted(set(change.after[field])) for field in ("roles", "submits_to")}
        change.after["value"] = change.after["value"] or change.name

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        accounts.require_person(edit.actor, _ACTION, change.changed[0])

    def link(self, edit: PolicyEdit, change: EntryChange) -> None:
        if change.changed:
            change.row.submits_to.set(get_submits_to_classes(edit, change))

    def apply_access_changes(self, edit: PolicyEdit, change: EntryChange) -> None:
        # Update users last. Otherwise a role that a file moves between groups would be lost briefly, and the user's
        # tokens with it.
        for user, _, after in sso_users.sync_roles(edit.actor, User.objects.all()) if change.changed else ():
            roles = [*after.roles, *(f"submitter to {name}" for name in after.submits_to)]
            change.effects.append(f"makes {user} {', '.join(roles)}" if roles else f"leaves {user} with no role")

    @transaction.atomic
    def delete(self, actor: User, row: ProviderGroup, *, reason: str = "") -> None:
        if permissions.is_admin(actor):
            accounts.require_person(actor, _ACTION)
        super().delete(actor, row, reason=reason)
        sso_users.sync_roles(actor, User.objects.all())

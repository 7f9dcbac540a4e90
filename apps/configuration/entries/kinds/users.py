"""Validate and save users and service accounts."""

from typing import Annotated, Literal

from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db.models import QuerySet
from pydantic import AfterValidator, Field

from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit
from apps.configuration.entries.fields import FlatValues, Name, PolicyEntry, SingleLine, UserName
from apps.core.auth import accounts
from apps.core.errors import Conflict, Invalid
from apps.core.models import ProviderAccount, ServiceAccount
from apps.policies import grants, offboarding, permissions, sso_users
from apps.policies.grants import ADMIN, UserRoles
from apps.policies.models import Role, WorkloadClass

RoleName = Literal["admin", "viewer", "approver", "operator"]
_PROVIDER_FIELDS = ("issuer", "subject")


def _validate_email(text: str) -> str:
    try:
        if text:
            validate_email(text)
    except ValidationError:
        raise ValueError("Must be an e-mail address.") from None
    return text


def get_submits_to_classes(edit: PolicyEdit, change: EntryChange) -> list[WorkloadClass]:
    names = (change.after | change.provided)["submits_to"]  # unsorted, so that a fault has the right index
    return [edit.find(WorkloadClass, name, "submits_to", index) for index, name in enumerate(names)]


class UserEntry(PolicyEntry):
    """A person or a program. A password is never part of an entry."""

    name: UserName
    email: Annotated[SingleLine, Field(max_length=254), AfterValidator(_validate_email)] = ""
    """Only admins see it."""
    active: bool = True
    """Disabling a user ends their sessions and tokens, for good."""
    service: bool = False
    """For a program. It holds tokens, and can neither sign in nor approve. Chosen once."""
    roles: list[RoleName] = []
    submits_to: Annotated[list[Name], Field(max_length=1000)] = []
    """The classes that take this user's jobs."""
    subject: Annotated[SingleLine, Field(max_length=255)] = ""
    """The `sub` by which the provider knows this person, who then has no password, and roles only from groups."""
    issuer: Annotated[SingleLine, Field(max_length=500)] = ""
    """That provider. By default, `LOADLINE_OIDC_ISSUER`."""


class UserKind(EntryKind[User]):
    key, subject, model, entry = "users", "user", User, UserEntry
    columns = {"email": "email", "active": "is_active"}
    private = ("email", "subject")

    def can_delete(self, user: User, row: User) -> bool:
        return False

    def delete(self, actor: User, row: User, *, reason: str = "") -> None:
        permissions.require(permissions.is_admin(actor), "Only an admin changes users.")
        raise Conflict("A user is never deleted, since the log names them. Set `active` to false instead.")

    def get_queryset(self) -> QuerySet[User]:
        users = super().get_queryset().select_related("service_account", "provider_account")
        return users.prefetch_related(grants.prefetch_grants())

    def get_stored_values(self, row: User) -> FlatValues:
        account = accounts.get_provider_account(row)
        return {
            **super().get_stored_values(row),
            "service": accounts.is_service_account(row),
            **(UserRoles([], []) if account else grants.get_roles(row))._asdict(),
            "subject": account.subject if account else "",
            "issuer": account.issuer if account else "",
        }

    def normalize(self, change: EntryChange) -> None:
        change.after |= {field: sorted(set(change.after[field])) for field in UserRoles._fields}
        if change.after["subject"] and not change.after["issuer"]:
            change.after["issuer"] = settings.OIDC.issuer if settings.OIDC else change.before["issuer"]

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        before, after = change.before, change.after
        if not change.is_new and before["service"] != after["service"]:
            raise Invalid("A user stays a person or a service account. Create another user instead.", "service")
        if not change.is_new and bool(before["subject"]) != bool(after["subject"]):
            raise Invalid("A user stays local, or the provider's. Create another user instead.", "subject")
        if not after["service"] and (change.changed != ["active"] or after["active"]):
            action = "add a person" if change.is_new else "change a person, other than by disabling them"
            accounts.require_person(edit.actor, action, change.changed[0])
        if after["service"] and Role.APPROVER in after["roles"]:
            raise Invalid("A service account cannot approve.", "roles")
        if after["subject"]:
            self._check_person_from_provider(change)
        elif after["issuer"]:
            raise Invalid("Give the `subject` too, by which that provider knows the person.", "issuer")
        elif change.name.lower().endswith(sso_users.USERNAME_SUFFIX):
            raise Invalid(f"A name that ends in {sso_users.USERNAME_SUFFIX} is for a person with a `subject`.", "name")

    def _check_person_from_provider(self, change: EntryChange) -> None:
        after = change.after
        if after["service"]:
            raise Invalid("A service account does not sign in, so it has no subject.", "subject")
        if not after["issuer"]:
            raise Invalid("Give the provider's issuer, since LOADLINE_OIDC_ISSUER is not set here.", "issuer")
        for field in UserRoles._fields:
            if after[field]:
                raise Invalid("A person from the provider has roles only from `provider_groups`.", field)
        same_subject = ProviderAccount.objects.filter(issuer=after["issuer"], subject=after["subject"])
        if other := same_subject.exclude(user__username=change.name).first():
            raise Conflict(f"That person is the user {other.user} already.", "subject")

    def write(self, edit: PolicyEdit, change: EntryChange) -> None:
        user, after = change.row, change.after
        if change.is_new:
            user.set_unusable_password()
        # Save only these fields: a concurrent password change does not take the policy lock.
        user.save(update_fields=None if change.is_new else ["email", "is_active"])
        if change.is_new and after["service"]:
            ServiceAccount.objects.create(user=user)
        if not after["subject"]:
            # Grant the roles now, since another entry's `link` counts the remaining admins.
            grants.set_roles(user, UserRoles(after["roles"], []))
        elif set(_PROVIDER_FIELDS) & set(change.changed):
            account = {"issuer": after["issuer"], "subject": after["subject"], "groups": [], "confirmed_at": None}
            ProviderAccount.objects.update_or_create(user=user, defaults=account)

    def link(self, edit: PolicyEdit, change: EntryChange) -> None:
        if not change.changed:
            return
        if not change.after["subject"]:
            self._require_remaining_local_admin(change)
            submits_to = [workload_class.name for workload_class in get_submits_to_classes(edit, change)]
            grants.set_roles(change.row, UserRoles(change.after["roles"], submits_to))
        if change.is_new:
            return
        if relinked := [name for name in _PROVIDER_FIELDS if name in change.changed]:
            sso_users.sync_roles(edit.actor, User.objects.filter(pk=change.row.pk))
            message = f"Whoever that is at the provider becomes {change.name}, with their jobs and their classes."
            change.add_risk(message, relinked[0])
        if "active" in change.changed and change.after["active"]:  # or an old file could re-enable a user unnoticed
            change.add_risk(f"{change.name} has been disabled. This enables them again.", "active")
        if relinked or "active" in change.changed:
            offboarding.end_access(edit.actor, change.row)

    def _require_remaining_local_admin(self, change: EntryChange) -> None:
        """Raise Conflict if no local admin would remain. Someone must be able to sign in while the provider is down."""
        before = change.before
        if before["service"] or not (before["active"] and ADMIN in before["roles"]):
            return
        field, admins = "roles" if change.after["active"] else "active", permissions.get_local_admins()
        if not admins:
            message = "is the last active admin who is a local person. Make another local person an admin first."
            raise Conflict(f"{change.name} {message}", field)
        if change.row.has_usable_password() and not any(admin.has_usable_password() for admin in admins):
            message = f"is the last active admin with a password. First run `loadline changepassword {admins[0]}`."
            raise Conflict(f"{change.name} {message}", field)

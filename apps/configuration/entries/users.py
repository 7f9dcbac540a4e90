from typing import Annotated, Literal

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db.models import Prefetch, QuerySet
from pydantic import AfterValidator, Field

from apps.configuration.editing import Change, Edit
from apps.configuration.entries.fields import Entry, Line, Name, UserName, Values
from apps.configuration.entries.kind import Kind
from apps.core.errors import Conflict
from apps.policies import access
from apps.policies.models import Grant, Role, WorkloadClass

_ADMIN = "admin"


def _email(text: str) -> str:
    try:
        if text:
            validate_email(text)
    except ValidationError:
        raise ValueError("Must be an e-mail address.") from None
    return text


class UserEntry(Entry):
    """A person or a program. A password is never part of an entry."""

    name: UserName
    email: Annotated[Line, Field(max_length=254), AfterValidator(_email)] = ""
    """Only admins see it."""
    active: bool = True
    """A user who is not active can neither log in nor use a token."""
    roles: list[Literal["admin", "viewer", "approver", "operator"]] = []
    submits_to: Annotated[list[Name], Field(max_length=1000)] = []
    """The classes that take this user's jobs."""


class Users(Kind[User]):
    key, subject, model, entry = "users", "user", User, UserEntry
    columns = {"email": "email", "active": "is_active"}
    private = ("email",)

    def can_delete(self, user: User, row: User) -> bool:
        return False

    def delete(self, actor: User, row: User, *, reason: str = "") -> None:
        access.require(access.is_admin(actor), "Only an admin changes users.")
        raise Conflict("A user is never deleted, since the log names them. Set `active` to false instead.")

    def rows(self) -> QuerySet[User]:
        return super().rows().prefetch_related(Prefetch("grants", Grant.objects.select_related("workload_class")))

    def stored(self, row: User) -> Values:
        grants = row.grants.all()
        roles = [grant.role for grant in grants if not grant.workload_class] + [_ADMIN] * row.is_superuser
        classes = [grant.workload_class.name for grant in grants if grant.workload_class]
        return super().stored(row) | {"roles": sorted(roles), "submits_to": sorted(classes)}

    def complete(self, change: Change) -> None:
        change.after |= {field: sorted(set(change.after[field])) for field in ("roles", "submits_to")}

    def write(self, edit: Edit, change: Change) -> None:
        user = change.row
        user.is_superuser = user.is_staff = _ADMIN in change.after["roles"]
        if change.is_new:
            user.set_unusable_password()
        # Not the whole row: `changepassword` takes no policy lock.
        user.save(update_fields=None if change.is_new else ["email", "is_active", "is_superuser", "is_staff"])

    def link(self, edit: Edit, change: Change) -> None:
        if not change.changed:
            return
        was_admin = change.before["active"] and _ADMIN in change.before["roles"]
        if was_admin and not User.objects.filter(is_active=True, is_superuser=True).exists():
            field = "roles" if change.after["active"] else "active"
            raise Conflict(f"{change.name} is the last active admin. Make another user an admin first.", field)
        names = (change.after | change.given)["submits_to"]  # in the order given, for the place of a fault
        classes = {edit.find(WorkloadClass, name, "submits_to", at) for at, name in enumerate(names)}
        Grant.objects.filter(user=change.row).delete()
        Grant.objects.bulk_create(
            [Grant(user=change.row, role=role) for role in change.after["roles"] if role != _ADMIN]
            + [Grant(user=change.row, role=Role.SUBMITTER, workload_class=it) for it in classes]
        )

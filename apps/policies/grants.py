"""Reading and writing the roles that a user holds."""

from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import Prefetch

from apps.policies.models import Grant, Role, WorkloadClass

ADMIN = "admin"


class UserRoles(NamedTuple):
    """Each sorted, as in a policy file."""

    roles: list[str]
    submits_to: list[str]


def prefetch_grants() -> Prefetch:
    """What `of` reads."""
    return Prefetch("grants", Grant.objects.select_related("workload_class"))


def get_roles(user: User) -> UserRoles:
    held = user.grants.all()
    roles = [it.role for it in held if not it.workload_class] + [ADMIN] * user.is_superuser
    return UserRoles(sorted(roles), sorted(it.workload_class.name for it in held if it.workload_class))


def set_roles(user: User, given: UserRoles) -> None:
    """In place of those that the user had."""
    user.is_superuser = user.is_staff = ADMIN in given.roles
    user.save(update_fields=["is_superuser", "is_staff"])
    Grant.objects.filter(user=user).delete()
    classes = WorkloadClass.objects.filter(name__in=given.submits_to)
    Grant.objects.bulk_create(
        [Grant(user=user, role=role) for role in given.roles if role != ADMIN]
        + [Grant(user=user, role=Role.SUBMITTER, workload_class=it) for it in classes]
    )

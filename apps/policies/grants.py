"""Reading and writing the roles that a user holds."""

from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import Prefetch

from apps.policies.models import Grant, Role, WorkloadClass

ADMIN = "admin"


class UserRoles(NamedTuple):
    """A user's roles and the classes that they may submit to, each sorted as in a policy file."""

    roles: list[str]
    submits_to: list[str]


def prefetch_grants() -> Prefetch:
    """Return the Prefetch that lets `get_roles` run without queries."""
    return Prefetch("grants", Grant.objects.select_related("workload_class"))


def get_roles(user: User) -> UserRoles:
    held = user.grants.all()
    roles = [grant.role for grant in held if not grant.workload_class] + ([ADMIN] if user.is_superuser else [])
    return UserRoles(sorted(roles), sorted(grant.workload_class.name for grant in held if grant.workload_class))


def set_roles(user: User, new_roles: UserRoles) -> None:
    user.is_superuser = user.is_staff = ADMIN in new_roles.roles
    user.save(update_fields=["is_superuser", "is_staff"])
    Grant.objects.filter(user=user).delete()
    classes = WorkloadClass.objects.filter(name__in=new_roles.submits_to)
    Grant.objects.bulk_create(
        [Grant(user=user, role=role) for role in new_roles.roles if role != ADMIN]
        + [Grant(user=user, role=Role.SUBMITTER, workload_class=workload_class) for workload_class in classes]
    )

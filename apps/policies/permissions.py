"""Permission checks by role, shared by the API, the console, its WebSocket and the commands."""

from django.contrib.auth.models import AnonymousUser, User
from django.db.models import Q, QuerySet

from apps.core.auth import accounts
from apps.core.db import raw_sql
from apps.core.errors import Forbidden
from apps.policies import sql
from apps.policies.models import Role, WorkloadClass


def is_admin(user: User) -> bool:
    return user.is_active and user.is_superuser


def get_local_admins() -> QuerySet[User]:
    """Return the admins who are neither service accounts nor single sign-on users, oldest first. One always exists."""
    admins = User.objects.filter(is_active=True, is_superuser=True)
    return admins.filter(service_account=None, provider_account=None).order_by("pk")


def _has_grant(user: User, role: Role, workload_class: WorkloadClass | None = None) -> bool:
    params = [user.pk, role.value, workload_class and workload_class.pk]
    return user.is_active and bool(raw_sql.fetch_all(sql.HAS_GRANT, params))


def can_view(user: User | AnonymousUser) -> bool:
    """Return true if the user has any role, which lets them see policy, the fleet, the log and the states of jobs."""
    if not isinstance(user, User) or not user.is_active:
        return False
    return user.is_superuser or bool(raw_sql.fetch_all(sql.HAS_ANY_ROLE, {"user": user.pk}))


def can_manage(user: User, workload_class: WorkloadClass) -> bool:
    """Return true if the user may change the class and its identities, and see the content of its jobs."""
    return is_admin(user) or (user.is_active and workload_class.owner_id == user.pk)


def can_submit(user: User, workload_class: WorkloadClass) -> bool:
    return can_manage(user, workload_class) or _has_grant(user, Role.SUBMITTER, workload_class)


def can_approve(user: User, workload_class: WorkloadClass) -> bool:
    if not (can_manage(user, workload_class) or _has_grant(user, Role.APPROVER)) or accounts.is_service_account(user):
        return False
    return not accounts.has_expired(user)


def can_run_trials(user: User, workload_class: WorkloadClass) -> bool:
    """Return true if the user may reserve a host and run the class's representative job on it."""
    return can_manage(user, workload_class) or can_operate(user)


def get_approvers(workload_class: WorkloadClass) -> QuerySet[User]:
    """Return every user for whom `can_approve` is true."""
    return _with_approver_role(workload_class).exclude(accounts.EXPIRED)


def get_expired_approvers(workload_class: WorkloadClass) -> QuerySet[User]:
    """Return the people who would be approvers if they signed in again."""
    return _with_approver_role(workload_class).filter(accounts.EXPIRED)


def _with_approver_role(workload_class: WorkloadClass) -> QuerySet[User]:
    has_role = Q(is_superuser=True) | Q(pk=workload_class.owner_id) | Q(grants__role=Role.APPROVER)
    return User.objects.filter(has_role, is_active=True, service_account=None).distinct().order_by("username")


def can_operate(user: User) -> bool:
    return is_admin(user) or _has_grant(user, Role.OPERATOR)


def require(allowed: bool, message: str, *place: str | int) -> None:
    if not allowed:
        raise Forbidden(message, *place)


def require_role(user: User) -> None:
    require(can_view(user), f"The user {user} has no role. An admin can grant one.")


def require_owner(user: User, workload_class: WorkloadClass, to: str) -> None:
    """Raise Forbidden unless the user owns the class. Being an admin is not enough."""
    message = f"Only the owner of the class {workload_class}, {workload_class.owner}, can {to}."
    require(user.is_active and user == workload_class.owner, message)

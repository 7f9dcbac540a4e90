"""Who may compare, promote and roll back releases. Each `require_` function raises Forbidden for anyone else."""

from django.contrib.auth.models import User

from apps.policies import permissions
from apps.policies.models import WorkloadClass
from apps.rollouts.models import Canary, Comparison


def can_review(user: User, workload_class: WorkloadClass) -> bool:
    """Return true if the user may promote a release for the class, and so be recorded as its reviewer."""
    return permissions.can_approve(user, workload_class)


def can_undo(user: User, workload_class: WorkloadClass) -> bool:
    """Return true if the user may stop the class's canary or roll back its release."""
    return permissions.can_operate(user) or can_review(user, workload_class)


def can_cancel(user: User, comparison: Comparison) -> bool:
    return permissions.can_run_trials(user, comparison.workload_class)


def can_view_outputs(user: User, comparison: Comparison) -> bool:
    """Return true if the user may see the comparison's files and output names, which a site may have chosen."""
    return permissions.can_manage(user, comparison.workload_class)


def require_can_review(user: User, workload_class: WorkloadClass) -> None:
    message = f"Only an approver, an admin or the owner of the class {workload_class} can review a release for it."
    permissions.require(can_review(user, workload_class), message)


def require_can_roll_back(user: User, workload_class: WorkloadClass) -> None:
    message = f"Only its owner, an approver, an operator or an admin can roll back the class {workload_class}."
    permissions.require(can_undo(user, workload_class), message)


def require_can_stop(user: User, canary: Canary) -> None:
    message = "Only its class's owner, an approver, an operator or an admin can stop a canary."
    permissions.require(can_undo(user, canary.workload_class), message)


def require_can_cancel(user: User, comparison: Comparison) -> None:
    permissions.require(can_cancel(user, comparison), "Only its class's owner, an operator or an admin can cancel it.")


def require_can_accept(user: User, workload_class: WorkloadClass) -> None:
    permissions.require_owner(user, workload_class, "accept a regression")


def require_owner_for_evidence(user: User, workload_class: WorkloadClass) -> None:
    permissions.require_owner(user, workload_class, "let live jobs be its evidence")


def require_can_discard(user: User) -> None:
    permissions.require(permissions.is_admin(user), "Only an admin can discard a release.")

"""Approving and revoking profiles for a class, a region and a release."""

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Now

from apps.core.auth import accounts
from apps.core.db import advisory_locks
from apps.policies import audit, permissions
from apps.policies.models import Profile, ProfileApproval, Region, Release, WorkloadClass

DEFAULT_PROFILE = "default"
REVOKED = "revoked"

IN_FORCE = Q(ended_at=None)


def in_force() -> QuerySet[ProfileApproval]:
    return ProfileApproval.objects.filter(IN_FORCE)


def check_approved(profile: Profile, workload_class: WorkloadClass, region: Region) -> str | None:
    """Return an error message if the profile is not approved on the active release, or else None."""
    scope = in_force().filter(profile=profile, workload_class=workload_class, region=region)
    is_approved = scope.filter(release=Release.objects.active_id(workload_class, region)).exists()
    return None if is_approved else format_not_approved(profile, workload_class, region)


def format_not_approved(profile: Profile, workload_class: WorkloadClass, region: Region) -> str:
    return (
        f"The profile {profile} is not approved for the class {workload_class} in the region {region} on the active "
        f"release. The class's owner, {workload_class.owner}, or an approver can approve it."
    )


def _require_approver(actor: User, workload_class: WorkloadClass) -> None:
    permissions.require(
        permissions.can_approve(actor, workload_class) or permissions.is_admin(actor),
        f"Only an approver or the owner of the class {workload_class} decides on its profiles.",
    )


def _log(event: str, actor: User, approval: ProfileApproval, reason: str, **data: str) -> None:
    scope = {"class": approval.workload_class.name, "region": approval.region.name, "release": approval.release.name}
    audit.log(f"profile.{event}", approval.profile.name, actor, reason, **scope, **data)


@transaction.atomic
def approve(
    actor: User, profile: Profile, workload_class: WorkloadClass, region: Region, release: Release, *, reason: str = ""
) -> ProfileApproval:
    accounts.require_person(actor, "approve a profile")
    _require_approver(actor, workload_class)
    # Without the lock, a concurrent edit of the profile could miss this approval and leave it in force.
    advisory_locks.acquire("policy")
    approval, is_new = in_force().get_or_create(
        profile=profile, workload_class=workload_class, region=region, release=release, defaults={"approved_by": actor}
    )
    if is_new:
        _log("approved", actor, approval, reason)
    return approval


def approve_default(actor: User, workload_class: WorkloadClass) -> list[ProfileApproval]:
    """Approve the default profile on the active release, in each region that has no decision on it yet."""
    profile = Profile.objects.get(name=DEFAULT_PROFILE)
    decided = workload_class.approvals.filter(profile=profile).values("region")
    return [
        approve(actor, profile, workload_class, class_route.region, release)
        for class_route in workload_class.class_routes.exclude(region__in=decided)
        if (release := Release.objects.active_for(workload_class, class_route.region))
    ]


def _end(actor: User, approval: ProfileApproval, end_reason: str, reason: str = "") -> None:
    if in_force().filter(pk=approval.pk).update(ended_at=Now(), ended_by=actor, end_reason=end_reason):
        _log("approval_ended", actor, approval, reason, end_reason=end_reason)
    approval.refresh_from_db()


@transaction.atomic
def revoke(actor: User, approval: ProfileApproval, *, reason: str = "") -> None:
    _require_approver(actor, approval.workload_class)
    advisory_locks.acquire("policy")
    _end(actor, approval, REVOKED, reason)


def copy_revocations(actor: User, workload_class: WorkloadClass, region: Region, left: Release, to: Release) -> None:
    """Revoke on the release `to` the profiles that were revoked on `left`, so that a rollback does not restore them."""
    scope = {"workload_class": workload_class, "region": region}
    approved_again = in_force().filter(**scope, release=left).values("profile")
    revoked = ProfileApproval.objects.filter(**scope, release=left, end_reason=REVOKED).values("profile")
    for approval in in_force().filter(**scope, release=to, profile__in=revoked).exclude(profile__in=approved_again):
        _end(actor, approval, REVOKED, f"It was revoked on {left}.")


def end_after_edit(actor: User, profile: Profile) -> list[ProfileApproval]:
    ended = list(in_force().filter(profile=profile))
    for approval in ended:
        _end(actor, approval, "profile_edited")
    return ended

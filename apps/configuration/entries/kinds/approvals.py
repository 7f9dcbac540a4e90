"""Grant and revoke profile approvals by name, singly or from the `approved` list of a profile's entry."""

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from pydantic import Field

from apps.configuration.entries.changes import EntryChange, PolicyEdit, collect_refusal, merge_refusals, prefix_faults
from apps.configuration.entries.fields import FieldGroup, Name
from apps.core.errors import Invalid, Refusal
from apps.policies import releases
from apps.policies.models import Profile, ProfileApproval, Region, WorkloadClass
from apps.policies.profile_approvals import REVOKED, approve, in_force, revoke


class ApprovalScope(FieldGroup):
    class_: Name = Field(alias="class")
    region: Name
    release: Name
    """A release's name, or a major version for those of its releases that are known now."""


class ApprovedEntry(ApprovalScope):
    revoke: bool = False
    """Ends this approval instead."""


class ApprovalRequest(ApprovalScope):
    profile: Name
    release: Name
    """A release's name, or a version that only one release has."""


@transaction.atomic
def approve_one(actor: User, request: ApprovalRequest, reason: str = "") -> ProfileApproval:
    edit = PolicyEdit(actor, reason)
    profile = edit.find(Profile, request.profile, "profile")
    workload_class = edit.find(WorkloadClass, request.class_, "class")
    region = edit.find(Region, request.region, "region")
    release, *others = matches = releases.find_by_name_or_version(request.release, "release")
    if others:
        raise Invalid(f"Name one of: {', '.join(map(str, matches))}.", "release")
    return approve(edit.actor, profile, workload_class, region, release, reason=edit.reason)


def get_approvals_in_force() -> QuerySet[ProfileApproval]:
    related = in_force().select_related("profile", "workload_class", "region", "release")
    return related.order_by("workload_class__name", "region__name", "release__name")


def to_entry(approval: ProfileApproval) -> dict[str, str]:
    return {"class": approval.workload_class.name, "region": approval.region.name, "release": approval.release.name}


def apply_approved_list(edit: PolicyEdit, change: EntryChange) -> None:
    listed: list[ApprovedEntry] = change.provided["approved"]
    unlisted = {approval.pk: approval for approval in get_approvals_in_force().filter(profile=change.row)}
    refusals: list[Refusal] = []
    for index, item in enumerate(listed):
        with collect_refusal(refusals, "approved", index):
            for approval in _apply_item(edit, change, item, index):
                unlisted.pop(approval.pk, None)
    if refusals:
        raise merge_refusals(refusals)
    for approval in unlisted.values():
        if listed:
            change.notes.append(f"The approval of {approval} is not listed, and stays. `revoke: true` would end it.")
            continue
        with prefix_faults("approved"):
            _revoke(edit, change, approval)


def _apply_item(edit: PolicyEdit, change: EntryChange, item: ApprovedEntry, index: int) -> list[ProfileApproval]:
    """Apply one item of the list, and return its approvals that were already in force."""
    workload_class = edit.find(WorkloadClass, item.class_, "class")
    region = edit.find(Region, item.region, "region")
    existing = []
    for release in releases.find_by_name_or_version(item.release, "release"):
        scope = change.row.approvals.filter(workload_class=workload_class, region=region, release=release)
        latest = scope.order_by("pk").last()
        if latest and latest.ended_at is None:
            existing.append(latest)
            if item.revoke:
                _revoke(edit, change, latest)
        elif not item.revoke:
            approval = approve(edit.actor, change.row, workload_class, region, release, reason=edit.reason)
            change.effects.append(f"approves {approval}")
            if latest and latest.end_reason == REVOKED:
                message = f"{latest.ended_by} revoked the approval of {latest} on {latest.ended_at:%Y-%m-%d}."
                change.add_risk(f"{message} This approves it again.", "approved", index)
    return existing


def _revoke(edit: PolicyEdit, change: EntryChange, approval: ProfileApproval) -> None:
    revoke(edit.actor, approval, reason=edit.reason)
    change.effects.append(f"revokes the approval of {approval}")

"""Approvals by name: one by itself, or the `approved` list of a profile's entry."""

from contextlib import suppress

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from pydantic import Field

from apps.configuration.editing import Change, Edit, NamesRefusedEntry, together, within
from apps.configuration.entries.fields import Name, Part
from apps.core.errors import Fault, Invalid, Refusal
from apps.policies import approvals, releases
from apps.policies.models import Profile, ProfileApproval, Region, WorkloadClass


class ApprovalScope(Part):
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
def approve_one(actor: User, asked: ApprovalRequest, reason: str = "") -> ProfileApproval:
    edit = Edit(actor, reason)
    profile = edit.find(Profile, asked.profile, "profile")
    workload_class = edit.find(WorkloadClass, asked.class_, "class")
    region = edit.find(Region, asked.region, "region")
    release, *others = found = releases.matching(asked.release, "release")
    if others:
        raise Invalid(f"Name one of: {', '.join(map(str, found))}.", "release")
    return approvals.approve(edit.actor, profile, workload_class, region, release, reason=edit.reason)


def in_force() -> QuerySet[ProfileApproval]:
    related = approvals.in_force().select_related("profile", "workload_class", "region", "release")
    return related.order_by("workload_class__name", "region__name", "release__name")


def describe(approval: ProfileApproval) -> dict[str, str]:
    return {"class": approval.workload_class.name, "region": approval.region.name, "release": approval.release.name}


def decide(edit: Edit, change: Change) -> None:
    listed: list[ApprovedEntry] = change.given["approved"]
    unlisted = {approval.pk: approval for approval in in_force().filter(profile=change.row)}
    refusals: list[Refusal] = []
    for at, item in enumerate(listed):
        try:
            with suppress(NamesRefusedEntry):
                for approval in _decide_one(edit, change, item, at):
                    unlisted.pop(approval.pk, None)
        except Refusal as refusal:
            refusals.append(within(("approved", at), refusal))
    if refusals:
        raise together(refusals)
    for approval in unlisted.values():
        if listed:
            change.notes.append(f"The approval of {approval} is not listed, and stays. `revoke: true` would end it.")
            continue
        try:
            _revoke(edit, change, approval)
        except Refusal as refusal:
            raise within(("approved",), refusal) from None


def _decide_one(edit: Edit, change: Change, item: ApprovedEntry, at: int) -> list[ProfileApproval]:
    """Gives the approvals that were in force for the item."""
    workload_class = edit.find(WorkloadClass, item.class_, "class")
    region = edit.find(Region, item.region, "region")
    found = []
    for release in releases.matching(item.release, "release"):
        scope = change.row.approvals.filter(workload_class=workload_class, region=region, release=release)
        latest = scope.order_by("pk").last()
        if latest and latest.ended_at is None:
            found.append(latest)
            if item.revoke:
                _revoke(edit, change, latest)
        elif not item.revoke:
            approval = approvals.approve(edit.actor, change.row, workload_class, region, release, reason=edit.reason)
            change.effects.append(f"approves {approval}")
            if latest and latest.end_reason == approvals.REVOKED:
                message = f"{latest.ended_by} revoked the approval of {latest} on {latest.ended_at:%Y-%m-%d}."
                change.risks.append(Fault(("approved", at), f"{message} This approves it again."))
    return found


def _revoke(edit: Edit, change: Change, approval: ProfileApproval) -> None:
    approvals.revoke(edit.actor, approval, reason=edit.reason)
    change.effects.append(f"revokes the approval of {approval}")

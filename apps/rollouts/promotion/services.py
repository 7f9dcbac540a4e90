"""Promote a release for a class and roll it back, and the other changes that apply to several classes at once."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Generic, TypeVar

from django.contrib.auth.models import User
from django.db import transaction

from apps.capacity.limits import services as limit_services
from apps.core import approval_requests
from apps.core.auth import accounts
from apps.core.db import advisory_locks
from apps.core.errors import (
    ConfirmationRequired,
    Conflict,
    EvidenceMissing,
    EvidenceStale,
    GateBlocked,
    Invalid,
    Refusal,
)
from apps.fleet import hosts
from apps.policies import audit, permissions, profile_approvals
from apps.policies.models import ProfileApproval, Region, Release, WorkloadClass
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.models import Acceptance, Canary, CanaryState, Comparison, ComparisonState, Promotion
from apps.rollouts.promotion import canaries, gate
from apps.rollouts.promotion.canary_threshold import Threshold
from apps.rollouts.promotion.gate import Checklist
from apps.rollouts.releases import active_release
from apps.rollouts.releases.active_release import ClassRegion

T = TypeVar("T")
_REFUSALS_BY_SEVERITY = (GateBlocked, EvidenceStale, EvidenceMissing, Refusal)


@dataclass
class PerClassResult(Generic[T]):
    done: list[T] = field(default_factory=list)
    refused: dict[ClassRegion, Refusal] = field(default_factory=dict)


def apply_to_each(places: Sequence[ClassRegion], act: Callable[[ClassRegion], T]) -> PerClassResult[T]:
    """Apply `act` to each class and region, collecting refusals. Raise the most severe if all were refused."""
    outcome: PerClassResult[T] = PerClassResult()
    for place in places:
        try:
            with transaction.atomic():
                outcome.done.append(act(place))
        except (Invalid, ConfirmationRequired):
            raise
        except Refusal as refusal:
            outcome.refused[place] = refusal
    if outcome.done:
        return outcome
    most_severe = next(
        refusal for kind in _REFUSALS_BY_SEVERITY for refusal in outcome.refused.values() if isinstance(refusal, kind)
    )
    raise type(most_severe)(" ".join(map(str, outcome.refused.values())))


@transaction.atomic
def start_canaries(
    actor: User,
    release: Release,
    workload_class: WorkloadClass | None = None,
    region: Region | None = None,
    **options: Any,
) -> PerClassResult[Canary]:
    """Start a canary for each affected class. `options` are passed to `canaries.start`."""
    advisory_locks.acquire("policy")
    places = comparison_services.get_affected_class_regions(release, workload_class, region)
    return apply_to_each(places, lambda place: canaries.start(actor, place, release, **options))


@transaction.atomic
def approve_profiles(
    actor: User, release: Release, workload_class: WorkloadClass | None = None, region: Region | None = None
) -> PerClassResult[list[ProfileApproval]]:
    """Approve on the release each profile that is approved on the active one."""
    accounts.require_person(actor, "approve a profile")
    advisory_locks.acquire("policy")

    def approve(place: ClassRegion) -> list[ProfileApproval]:
        require_can_review(actor, place)
        missing = gate.get_profiles_to_approve(place, release)
        return [
            profile_approvals.approve(actor, profile, place.workload_class, place.region, release)
            for profile in missing
        ]

    return apply_to_each(comparison_services.get_affected_class_regions(release, workload_class, region), approve)


@transaction.atomic
def accept_regression(actor: User, comparison: Comparison, reason: str) -> Acceptance:
    """Record the owner's acceptance of a measured regression. Missing evidence cannot be accepted."""
    accounts.require_person(actor, "accept a regression")
    advisory_locks.acquire("policy")
    comparison = Comparison.objects.get(pk=comparison.pk)
    workload_class = comparison.workload_class
    require_can_accept(actor, workload_class)
    if not (reason := approval_requests.clean_comment(reason, "reason")):
        raise Invalid("Say why the regression is worth it.", "reason")
    if comparison.state != ComparisonState.BLOCKED:
        raise EvidenceMissing(f"{comparison} is {comparison.state}, so it has measured no regression to accept.")
    if Acceptance.objects.filter(comparison=comparison).exists():
        raise Conflict(f"The regression in {str(comparison).lower()} has been accepted already.")
    if changes := gate.get_stale_reasons(comparison):
        raise EvidenceStale(f"{comparison} is stale. {' '.join(changes)}")
    if (limit := gate.get_candidate_limit(comparison)) is None:
        raise EvidenceMissing(f"First measure the class on {comparison.release}, and have that limit approved.")
    accepted = Acceptance.objects.create(comparison=comparison, owner=actor, reason=reason, limit=limit)
    data = {"comparison": comparison.pk, "release": comparison.release.name, "per_host": limit.per_host}
    audit.log("class.regression_accepted", workload_class.name, actor, **data)
    return accepted


def require_can_accept(actor: User, workload_class: WorkloadClass) -> None:
    permissions.require_owner(actor, workload_class, "accept a regression")


def require_can_roll_back(actor: User, place: ClassRegion) -> None:
    message = f"Only its owner, an approver, an operator or an admin can roll back the class {place.workload_class}."
    permissions.require(canaries.can_undo(actor, place.workload_class), message)


def require_can_review(actor: User, place: ClassRegion) -> None:
    message = (
        f"Only an approver, an admin or the owner of the class {place.workload_class} can review a release for it."
    )
    permissions.require(gate.can_review(actor, place.workload_class), message)


@transaction.atomic
def promote(
    actor: User,
    release: Release,
    workload_class: WorkloadClass | None = None,
    region: Region | None = None,
    *,
    reason: str = "",
    confirmed: bool = False,
) -> PerClassResult[Promotion]:
    accounts.require_person(actor, "promote a release")
    reason = approval_requests.clean_comment(reason, "reason")
    advisory_locks.acquire("policy")  # every change of policy, limits or approvals takes this lock too

    def one(place: ClassRegion) -> Promotion:
        require_can_review(actor, place)
        checklist = gate.build_checklist(place, release)
        if refusal := checklist.get_refusal():
            raise refusal
        if not confirmed and (risk := get_host_loss_warning(place, release)):
            raise ConfirmationRequired(f"{risk} This needs confirmation.")
        canaries.end_stale_limits(actor, checklist)
        return _record_promotion(actor, place, release, reason, checklist)

    return apply_to_each(comparison_services.get_affected_class_regions(release, workload_class, region), one)


def get_host_loss_warning(place: ClassRegion, release: Release) -> str | None:
    """Return a warning if fewer hosts would serve the class after the promotion."""
    eligible = hosts.live().filter(pk__in=[host.pk for host in hosts.get_eligible(place.region, place.workload_class)])
    serving_now, serving_after = (
        eligible.filter(releases=build).count() for build in (place.get_active_release(), release)
    )
    if serving_after >= serving_now:
        return None
    verb = "holds" if serving_after == 1 else "hold"
    return f"{serving_now} hosts serve {place}, and {serving_after} of its hosts {verb} {release}."


def _record_promotion(
    actor: User,
    place: ClassRegion,
    to: Release,
    reason: str,
    checklist: Checklist | None,
    undoes: Promotion | None = None,
) -> Promotion:
    before, evidence = place.get_active_release(), [asdict(item) for item in checklist.items] if checklist else []
    if lost := gate.get_profiles_to_approve(place, to):
        message = f"Jobs are refused until these profiles are approved on {to}: {', '.join(map(str, lost))}."
        evidence.append(asdict(gate.Item("profiles", gate.Status.MISSING, message, fixes=(gate.Fix.PROFILES,))))
    threshold = Threshold()
    if canary := canaries.get_running().filter(**place.lookup).first():
        if canary.release == to:
            threshold = canary.threshold
            canaries.end(canary, CanaryState.PROMOTED, f"{actor} promoted it.", actor)
            evidence.append(
                asdict(gate.Item("canary", gate.Status.MET, f"{canary} ran.", rests_on={"canary": canary.pk}))
            )
        else:
            canaries.end(canary, CanaryState.STOPPED, f"Its baseline was replaced by {to}.", actor)
    active_release.activate(place, to, is_rollback=undoes is not None)
    limit_fields = ("id", "shape", "per_host", "per_group", "ceiling", "emergency_memory", "on_margin_lost")
    promotion = Promotion.objects.create(
        **place.lookup,
        **asdict(threshold),
        release=to,
        baseline=before,
        actor=actor,
        reason=reason,
        undoes=undoes,
        evidence=evidence,
        limits=list(limit_services.get_limits_in_force().filter(**place.lookup, release=to).values(*limit_fields)),
    )
    data = {name: value for name, value in promotion.event_data.items() if name != "class"}
    verb = "rolled_back" if undoes else "promoted"
    audit.log(f"class.release_{verb}", place.workload_class.name, actor, promotion=promotion.pk, **data)
    promotion.refresh_from_db()
    return promotion


def get_undoable_promotion(place: ClassRegion) -> Promotion | None:
    """Return the latest promotion, unless it is a rollback: a second rollback would not reach the previous release."""
    latest = Promotion.objects.filter(**place.lookup).order_by("pk").last()
    return latest if latest and latest.undoes_id is None else None


def get_promotions_to_roll_back(
    release: Release | None = None, workload_class: WorkloadClass | None = None, region: Region | None = None
) -> list[Promotion]:
    """Return the promotions that a rollback would undo: by default, those of the release promoted last."""
    places = active_release.get_class_regions(workload_class, region)
    promotions = [promotion for promotion in map(get_undoable_promotion, places) if promotion]
    if release is None:
        scope = {
            "workload_class__in": [place.workload_class for place in places],
            "region__in": [place.region for place in places],
        }
        last = Promotion.objects.filter(**scope, undoes=None).order_by("pk").last()
        release = last.release if last else None
    if not (promotions := [promotion for promotion in promotions if promotion.release == release]):
        hint = " To end a canary, stop it." if canaries.get_running().exists() else ""
        raise Conflict(f"There is no promotion to roll back.{hint}")
    return promotions


@transaction.atomic
def roll_back(
    actor: User,
    release: Release | None = None,
    workload_class: WorkloadClass | None = None,
    region: Region | None = None,
    *,
    reason: str = "",
) -> PerClassResult[Promotion]:
    """Restore the previous release. This is the only change of release that needs no evidence."""
    reason = approval_requests.clean_comment(reason, "reason")
    advisory_locks.acquire("policy")
    promotions = {
        ClassRegion(promotion.workload_class, promotion.region): promotion
        for promotion in get_promotions_to_roll_back(release, workload_class, region)
    }

    def one(place: ClassRegion) -> Promotion:
        promotion = promotions[place]
        require_can_roll_back(actor, place)
        eligible = [host.pk for host in hosts.get_eligible(place.region, place.workload_class)]
        if not hosts.live().filter(pk__in=eligible, releases=promotion.baseline).exists():
            raise Conflict(
                f"No ready host holds {promotion.baseline} for {place}. Start one that does, then roll back."
            )
        profile_approvals.copy_revocations(
            actor, place.workload_class, place.region, promotion.release, promotion.baseline
        )
        return _record_promotion(actor, place, promotion.baseline, reason, None, undoes=promotion)

    outcome = apply_to_each(list(promotions), one)
    undone, restored = outcome.done[0].baseline, outcome.done[0].release
    for place in active_release.get_class_regions(workload_class, region):
        if place not in promotions and place.get_active_release() == undone:
            outcome.refused[place] = Conflict(
                f"{place} stays on {undone}, as it has no promotion to undo. The gate leads to {restored}."
            )
    return outcome

"""Promote a release for a class, and the other changes that apply to several classes at once."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Generic, TypeVar

from django.contrib.auth.models import User
from django.db import transaction

from apps.capacity.limits import services as limit_services
from apps.core import approval_requests
from apps.core.auth import accounts
from apps.core.db import advisory_locks
from apps.core.errors import ConfirmationRequired, Conflict, EvidenceMissing, EvidenceStale, Invalid, Refusal
from apps.fleet import hosts
from apps.policies import audit, profile_approvals
from apps.policies.models import ProfileApproval, Region, Release, WorkloadClass
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.models import Acceptance, Canary, CanaryState, Comparison, ComparisonState, Promotion, Threshold
from apps.rollouts.promotion import canaries, gate
from apps.rollouts.promotion.gate import Fix, Item, Status
from apps.rollouts.releases import active_release
from apps.rollouts.releases.active_release import ClassRegion

T = TypeVar("T")
_REFUSALS_BY_SEVERITY = (*gate.REFUSALS.values(), Refusal)


@dataclass
class PerClassResult(Generic[T]):
    done: list[T] = field(default_factory=list)
    refused: dict[ClassRegion, Refusal] = field(default_factory=dict)


def apply_to_each(scopes: Sequence[ClassRegion], act: Callable[[ClassRegion], T]) -> PerClassResult[T]:
    """Apply `act` to each class and region, collecting refusals. Raise the most severe if all were refused."""
    outcome: PerClassResult[T] = PerClassResult()
    for scope in scopes:
        try:
            with transaction.atomic():
                outcome.done.append(act(scope))
        except (Invalid, ConfirmationRequired):
            raise
        except Refusal as refusal:
            outcome.refused[scope] = refusal
    if outcome.done:
        return outcome
    refusals = outcome.refused.values()
    most_severe = next(refusal for kind in _REFUSALS_BY_SEVERITY for refusal in refusals if isinstance(refusal, kind))
    raise type(most_severe)(" ".join(map(str, refusals)))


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
    scopes = comparison_services.get_affected_class_regions(release, workload_class, region)
    return apply_to_each(scopes, lambda scope: canaries.start(actor, scope, release, **options))


@transaction.atomic
def approve_profiles(
    actor: User, release: Release, workload_class: WorkloadClass | None = None, region: Region | None = None
) -> PerClassResult[list[ProfileApproval]]:
    """Approve on the release each profile that is approved on the active one."""
    accounts.require_person(actor, "approve a profile")
    advisory_locks.acquire("policy")

    def approve(scope: ClassRegion) -> list[ProfileApproval]:
        rollout_permissions.require_can_review(actor, scope.workload_class)
        missing = gate.get_profiles_to_approve(scope, release)
        return [profile_approvals.approve(actor, profile, release=release, **scope.lookup) for profile in missing]

    return apply_to_each(comparison_services.get_affected_class_regions(release, workload_class, region), approve)


@transaction.atomic
def accept_regression(actor: User, comparison: Comparison, reason: str) -> Acceptance:
    """Record the owner's acceptance of a measured regression. Missing evidence cannot be accepted."""
    accounts.require_person(actor, "accept a regression")
    advisory_locks.acquire("policy")
    comparison = Comparison.objects.get(pk=comparison.pk)
    workload_class = comparison.workload_class
    rollout_permissions.require_can_accept(actor, workload_class)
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

    def promote_one(scope: ClassRegion) -> Promotion:
        rollout_permissions.require_can_review(actor, scope.workload_class)
        checklist = gate.build_checklist(scope, release)
        if refusal := checklist.get_refusal():
            raise refusal
        if not confirmed and (risk := get_host_loss_warning(scope, release)):
            raise ConfirmationRequired(f"{risk} This needs confirmation.")
        canaries.end_stale_limits(actor, checklist)
        return record_promotion(actor, scope, release, reason, checklist.items)

    return apply_to_each(comparison_services.get_affected_class_regions(release, workload_class, region), promote_one)


def count_live_hosts(scope: ClassRegion, release: Release) -> int:
    """Count the live hosts that may run the class and have the release."""
    eligible = [host.pk for host in hosts.get_eligible(scope.region, scope.workload_class)]
    return hosts.live().filter(pk__in=eligible, releases=release).count()


def get_host_loss_warning(scope: ClassRegion, release: Release) -> str | None:
    """Return a warning if fewer hosts would serve the class after the promotion."""
    serving_now, serving_after = count_live_hosts(scope, scope.get_active_release()), count_live_hosts(scope, release)
    if serving_after >= serving_now:
        return None
    verb = "holds" if serving_after == 1 else "hold"
    return f"{serving_now} hosts serve {scope}, and {serving_after} of its hosts {verb} {release}."


def record_promotion(
    actor: User, scope: ClassRegion, to: Release, reason: str, items: list[Item], undoes: Promotion | None = None
) -> Promotion:
    """Activate the release, end the class's canary, and store the evidence and limits as they are now."""
    before, evidence = scope.get_active_release(), list(items)
    if lost := gate.get_profiles_to_approve(scope, to):
        message = f"Jobs are refused until these profiles are approved on {to}: {', '.join(map(str, lost))}."
        evidence.append(Item("profiles", Status.MISSING, message, fixes=(Fix.PROFILES,)))
    threshold = Threshold()
    if canary := canaries.get_running().filter(**scope.lookup).first():
        if canary.release == to:
            threshold = canary.threshold
            canaries.end(canary, CanaryState.PROMOTED, f"{actor} promoted it.", actor)
            evidence.append(Item("canary", Status.MET, f"{canary} ran.", rests_on={"canary": canary.pk}))
        else:
            canaries.end(canary, CanaryState.STOPPED, f"Its baseline was replaced by {to}.", actor)
    active_release.activate(scope, to, is_rollback=undoes is not None)
    limit_fields = ("id", "shape", "per_host", "per_group", "ceiling", "emergency_memory", "on_margin_lost")
    promotion = Promotion.objects.create(
        **scope.lookup,
        **asdict(threshold),
        release=to,
        baseline=before,
        actor=actor,
        reason=reason,
        undoes=undoes,
        evidence=[asdict(item) for item in evidence],
        limits=list(limit_services.get_limits_in_force().filter(**scope.lookup, release=to).values(*limit_fields)),
    )
    data = {name: value for name, value in promotion.event_data.items() if name != "class"}
    verb = "rolled_back" if undoes else "promoted"
    audit.log(f"class.release_{verb}", scope.workload_class.name, actor, promotion=promotion.pk, **data)
    promotion.refresh_from_db()
    return promotion

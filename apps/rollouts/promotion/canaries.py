"""Start and stop canaries, which run a few groups on a candidate release beside the active one."""

import math
from collections.abc import Sequence
from dataclasses import replace

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from apps.capacity import conditions
from apps.capacity.limits import services as limit_services
from apps.core import approval_requests
from apps.core.auth import accounts
from apps.core.db import advisory_locks
from apps.core.errors import Conflict, Invalid, NoEligibleHost
from apps.core.events import event_log
from apps.core.states import Mode
from apps.fleet.models import Host
from apps.policies import audit, permissions
from apps.policies.models import Release, WorkloadClass
from apps.rollouts.models import CANARY, Canary, CanaryState, Comparison, ComparisonState
from apps.rollouts.promotion import canary_metrics, gate
from apps.rollouts.promotion.canary_threshold import Threshold
from apps.rollouts.promotion.gate import Checklist, Fix, Status
from apps.rollouts.releases import active_release
from apps.rollouts.releases.active_release import ClassRegion


def get_running() -> QuerySet[Canary]:
    return Canary.objects.filter(state=CanaryState.RUNNING)


def validate_threshold(threshold: Threshold) -> None:
    for name, most in (("failure_rise", 0.5), ("slowdown", 10)):
        if not (math.isfinite(value := getattr(threshold, name)) and 0 < value <= most):
            raise Invalid(f"Must be above 0 and at most {most:g}.", name)


def require_owner_for_evidence(actor: User, workload_class: WorkloadClass) -> None:
    permissions.require_owner(actor, workload_class, "let live jobs be its evidence")


def _require_gate(actor: User, checklist: Checklist, *, for_evidence: bool) -> None:
    workload_class = checklist.place.workload_class
    accounts.require_person(actor, "start a canary")
    if not for_evidence:
        message = f"Only an approver, an admin or the owner of the class {workload_class} can start its canary."
        permissions.require(gate.can_review(actor, workload_class), message)
        if refusal := checklist.get_refusal():
            raise refusal
        return
    require_owner_for_evidence(actor, workload_class)
    excused = {item.shape for item in checklist.unmet if Fix.LIVE in item.fixes}
    blocking = [item for item in checklist.unmet if item.shape not in excused or item.status == Status.BLOCKED]
    if refusal := replace(checklist, items=blocking).get_refusal():
        raise refusal
    if not excused:
        raise Conflict(f"{checklist.place} has its evidence already. Start an ordinary canary.")


def _choose_hosts(checklist: Checklist, groups: int | None) -> list[Host]:
    """Choose the canary's hosts, taking one of each shape first."""
    serving = [host for host in checklist.hosts if host.mode == Mode.SERVING]
    firsts = list({host.shape: host for host in reversed(serving)}.values())
    ordered = [*firsts, *(host for host in serving if host not in firsts)]
    if not ordered:
        raise NoEligibleHost(f"No serving host holds the release “{checklist.release}” for {checklist.place}.")
    if groups is not None and not 1 <= groups <= len(ordered):
        raise Invalid(f"Must be from 1 to {len(ordered)}: each host that holds the release gives one.", "groups")
    return ordered[: groups or len(firsts)]


def end_stale_limits(actor: User, checklist: Checklist) -> None:
    """End limits above the provisional one whose measurement is stale. Live jobs justify only the provisional limit."""
    place, release = checklist.place, checklist.release
    for host in checklist.hosts:
        higher = limit_services.get_limits_in_force().filter(
            **place.lookup, release=release, shape=host.shape, per_host__gt=host.provisional_limit
        )
        if (limit := higher.first()) and conditions.find_changes(limit.request.measurement):
            higher.update(ended_at=Now())
            about = {"limit": limit.pk, "region": place.region.name, "release": release.name}
            audit.log("class.limit_ended", place.workload_class.name, actor, "Its evidence is stale.", **about)


@transaction.atomic
def start(
    actor: User,
    place: ClassRegion,
    release: Release,
    *,
    groups: int | None = None,
    threshold: Threshold | None = None,
    for_evidence: bool = False,
    reason: str = "",
) -> Canary:
    """Start a canary. It must pass the gate like a promotion, unless its live jobs are to be the evidence."""
    validate_threshold(threshold := threshold or Threshold())
    reason = approval_requests.clean_comment(reason, "reason")
    advisory_locks.acquire("policy")
    place = place.reload()
    if place.get_active_release() == release:
        raise Conflict(f"The release “{release}” is active already for {place}.")
    if other := get_running().filter(**place.lookup).first():
        raise Conflict(f"{place} has a canary already, of {other.release}. Stop that first.")
    checklist = gate.build_checklist(place, release)
    _require_gate(actor, checklist, for_evidence=for_evidence)
    blocked = Comparison.objects.filter(**place.lookup, release=release, state=ComparisonState.BLOCKED).last()
    # Editing the class makes a blocked comparison stale, which must not silently bypass it.
    if for_evidence and blocked and not reason:
        raise Invalid(f"{blocked} was blocked. Say why live jobs should run on this release all the same.", "reason")
    chosen: Sequence[Host] = _choose_hosts(checklist, groups)
    end_stale_limits(actor, checklist)
    canary = Canary.objects.create(
        **place.lookup,
        release=release,
        baseline=checklist.baseline,
        actor=actor,
        reason=reason,
        for_evidence=for_evidence,
        failure_rise=threshold.failure_rise,
        slowdown=threshold.slowdown,
        images={host.shape: host.os_image for host in chosen},
        conditions=conditions.get_current_conditions(place.workload_class, place.region),
    )
    canary.hosts.set(chosen)
    active_release.mark_canary_started(place, release, [host.pk for host in chosen])
    names = [host.name for host in chosen]
    event_log.record(
        "canary.running", canary.pk, actor=actor, wake=True, hosts=names, for_evidence=for_evidence, **canary.event_data
    )
    canary.refresh_from_db()
    return canary


def end(canary: Canary, to: CanaryState, why: str, actor: User | None) -> bool:
    """End a canary, letting its groups finish their jobs. The caller holds the policy lock."""
    figures = canary_metrics.get_figures(canary)
    if to == CanaryState.STOPPED and figures.crossed:  # or an early stop would keep its evidence valid
        to, why = CanaryState.ROLLED_BACK, figures.crossed
    fields = {"why": why, "figures": figures.model_dump(mode="json"), "finished_at": Now()}
    if ended := CANARY.move(canary, to, fields=fields, actor=actor, wake=True, why=why, **canary.event_data):
        place = ClassRegion(canary.workload_class, canary.region)
        active_release.mark_canary_ended(place, canary.release, has_failed=to == CanaryState.ROLLED_BACK)
    canary.refresh_from_db()
    return ended


def can_undo(user: User, workload_class: WorkloadClass) -> bool:
    """Return true if the user may stop the class's canary or roll back its release."""
    return permissions.can_operate(user) or gate.can_review(user, workload_class)


def require_can_stop(actor: User, canary: Canary) -> None:
    message = "Only its class's owner, an approver, an operator or an admin can stop a canary."
    permissions.require(can_undo(actor, canary.workload_class), message)


@transaction.atomic
def stop(actor: User, canary: Canary, reason: str = "") -> None:
    require_can_stop(actor, canary)
    advisory_locks.acquire("policy")
    why = f"{actor} stopped it. {approval_requests.clean_comment(reason, 'reason')}".strip()
    if not end(canary, CanaryState.STOPPED, why, actor):
        raise Conflict(f"The canary has ended already, as {canary.state}.")


def roll_back_failing_canaries() -> None:
    """End each canary that has crossed its rollback threshold."""
    for canary in get_running():
        if crossed := canary_metrics.get_figures(canary).crossed:
            with transaction.atomic():
                advisory_locks.acquire("policy")
                end(canary, CanaryState.ROLLED_BACK, crossed, None)

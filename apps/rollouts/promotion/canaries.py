"""Start and stop canaries, which run a few groups on a candidate release beside the active one."""

from dataclasses import asdict, replace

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
from apps.policies.models import Release, ReleaseState
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.models import CANARY, Canary, CanaryState, Comparison, ComparisonState, Threshold
from apps.rollouts.promotion import canary_metrics, gate
from apps.rollouts.promotion.gate import Fix, GateChecklist, Status
from apps.rollouts.releases import active_release
from apps.rollouts.releases.active_release import ClassRegion


def get_running() -> QuerySet[Canary]:
    return Canary.objects.filter(state=CanaryState.RUNNING)


def validate_threshold(threshold: Threshold) -> None:
    for name, most in (("failure_rise", 0.5), ("slowdown", 10)):
        if not 0 < getattr(threshold, name) <= most:  # NaN fails this too
            raise Invalid(f"Must be above 0 and at most {most:g}.", name)


def _require_gate(actor: User, checklist: GateChecklist, *, for_evidence: bool) -> None:
    workload_class = checklist.scope.workload_class
    accounts.require_person(actor, "start a canary")
    if not for_evidence:
        message = f"Only an approver, an admin or the owner of the class {workload_class} can start its canary."
        permissions.require(rollout_permissions.can_review(actor, workload_class), message)
        if refusal := checklist.get_refusal():
            raise refusal
        return
    rollout_permissions.require_owner_for_evidence(actor, workload_class)
    excused = {item.shape for item in checklist.unmet if Fix.LIVE in item.fixes}
    blocking = [item for item in checklist.unmet if item.shape not in excused or item.status == Status.BLOCKED]
    if refusal := replace(checklist, items=blocking).get_refusal():
        raise refusal
    if not excused:
        raise Conflict(f"{checklist.scope} has its evidence already. Start an ordinary canary.")


def _choose_hosts(checklist: GateChecklist, groups: int | None) -> list[Host]:
    """Choose the canary's hosts, taking one of each shape first."""
    serving = [host for host in checklist.hosts if host.mode == Mode.SERVING]
    firsts = list({host.shape: host for host in reversed(serving)}.values())
    ordered = [*firsts, *(host for host in serving if host not in firsts)]
    if not ordered:
        raise NoEligibleHost(f"No serving host holds the release “{checklist.release}” for {checklist.scope}.")
    if groups is not None and not 1 <= groups <= len(ordered):
        raise Invalid(f"Must be from 1 to {len(ordered)}: each host that holds the release gives one.", "groups")
    return ordered[: groups or len(firsts)]


def end_stale_limits(actor: User, checklist: GateChecklist) -> None:
    """End limits above the provisional one whose measurement is stale. Live jobs justify only the provisional limit."""
    scope, release = checklist.scope, checklist.release
    limits = limit_services.get_limits_in_force().filter(**scope.lookup, release=release)
    for host in checklist.hosts:
        higher = limits.filter(shape=host.shape, per_host__gt=host.provisional_limit)
        if (limit := higher.first()) and conditions.find_changes(limit.request.measurement):
            higher.update(ended_at=Now())
            data = {"limit": limit.pk, "region": scope.region.name, "release": release.name}
            audit.log("class.limit_ended", scope.workload_class.name, actor, "Its evidence is stale.", **data)


@transaction.atomic
def start(
    actor: User,
    scope: ClassRegion,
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
    scope = scope.reload()
    if scope.get_active_release() == release:
        raise Conflict(f"The release “{release}” is active already for {scope}.")
    if other := get_running().filter(**scope.lookup).first():
        raise Conflict(f"{scope} has a canary already, of {other.release}. Stop that first.")
    checklist = gate.build_checklist(scope, release)
    _require_gate(actor, checklist, for_evidence=for_evidence)
    blocked = Comparison.objects.filter(**scope.lookup, release=release, state=ComparisonState.BLOCKED).last()
    # Editing the class makes a blocked comparison stale, which must not silently bypass it.
    if for_evidence and blocked and not reason:
        raise Invalid(f"{blocked} was blocked. Say why live jobs should run on this release all the same.", "reason")
    chosen = _choose_hosts(checklist, groups)
    end_stale_limits(actor, checklist)
    canary = Canary.objects.create(
        **scope.lookup,
        release=release,
        baseline=checklist.baseline,
        actor=actor,
        reason=reason,
        for_evidence=for_evidence,
        **asdict(threshold),
        images={host.shape: host.os_image for host in chosen},
        conditions=conditions.get_current_conditions(scope.workload_class, scope.region),
    )
    canary.hosts.set(chosen)
    active_release.set_canary_state(scope, release, ReleaseState.CANARY, [host.pk for host in chosen])
    data = {"hosts": [host.name for host in chosen], "for_evidence": for_evidence, **canary.event_data}
    event_log.record("canary.running", canary.pk, actor=actor, wake=True, **data)
    canary.refresh_from_db()
    return canary


def end(canary: Canary, to: CanaryState, why: str, actor: User | None) -> bool:
    """End a canary, letting its groups finish their jobs. The caller holds the policy lock."""
    figures = canary_metrics.get_figures(canary)
    if to == CanaryState.STOPPED and figures.crossed:  # otherwise stopping it early would keep its evidence valid
        to, why = CanaryState.ROLLED_BACK, figures.crossed
    fields = {"why": why, "figures": figures.model_dump(mode="json"), "finished_at": Now()}
    if ended := CANARY.move(canary, to, fields=fields, actor=actor, wake=True, why=why, **canary.event_data):
        state = ReleaseState.ROLLED_BACK if to == CanaryState.ROLLED_BACK else ReleaseState.CANDIDATE
        active_release.set_canary_state(ClassRegion.from_row(canary), canary.release, state)
    canary.refresh_from_db()
    return ended


@transaction.atomic
def stop(actor: User, canary: Canary, reason: str = "") -> None:
    rollout_permissions.require_can_stop(actor, canary)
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

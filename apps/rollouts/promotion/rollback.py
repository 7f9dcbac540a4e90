"""Roll classes back to the release that they ran before their last promotion."""

from django.contrib.auth.models import User
from django.db import transaction

from apps.core import approval_requests
from apps.core.db import advisory_locks
from apps.core.errors import Conflict
from apps.policies import profile_approvals
from apps.policies.models import Region, Release, WorkloadClass
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.models import Promotion
from apps.rollouts.promotion import canaries
from apps.rollouts.promotion.services import PerClassResult, apply_to_each, count_live_hosts, record_promotion
from apps.rollouts.releases import active_release
from apps.rollouts.releases.active_release import ClassRegion


def get_promotions_to_roll_back(
    release: Release | None = None, workload_class: WorkloadClass | None = None, region: Region | None = None
) -> list[Promotion]:
    """Return the promotions that a rollback would undo: by default, those of the release promoted last."""
    scopes = active_release.get_class_regions(workload_class, region)
    if release is None:
        classes, regions = [scope.workload_class for scope in scopes], [scope.region for scope in scopes]
        last = Promotion.objects.filter(workload_class__in=classes, region__in=regions, undoes=None).last()
        release = last.release if last else None
    undoable = filter(None, (scope.get_undoable_promotion() for scope in scopes))
    if not (promotions := [promotion for promotion in undoable if promotion.release == release]):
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
    undoable = get_promotions_to_roll_back(release, workload_class, region)
    promotions = {ClassRegion.from_row(promotion): promotion for promotion in undoable}

    def roll_back_one(scope: ClassRegion) -> Promotion:
        promotion = promotions[scope]
        rollout_permissions.require_can_roll_back(actor, scope.workload_class)
        previous = promotion.baseline
        if not count_live_hosts(scope, previous):
            raise Conflict(f"No ready host holds {previous} for {scope}. Start one that does, then roll back.")
        profile_approvals.copy_revocations(actor, scope.workload_class, scope.region, promotion.release, previous)
        return record_promotion(actor, scope, previous, reason, [], undoes=promotion)

    outcome = apply_to_each(list(promotions), roll_back_one)
    undone, restored = outcome.done[0].baseline, outcome.done[0].release
    for scope in active_release.get_class_regions(workload_class, region):
        if scope not in promotions and scope.get_active_release() == undone:
            outcome.refused[scope] = Conflict(
                f"{scope} stays on {undone}, as it has no promotion to undo. The gate leads to {restored}."
            )
    return outcome

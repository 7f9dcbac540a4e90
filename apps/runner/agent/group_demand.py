"""Calculate how many groups a host needs for its queued and running jobs, a coming peak, or a trial."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from django.db.models.functions import Now

from apps.core.states import Mode
from apps.fleet import hosts
from apps.fleet.group_planning import ClassJobs, GroupKind, count_groups_needed, get_max_groups
from apps.fleet.limits_in_force import LimitsInForce
from apps.fleet.models import Host, Peak
from apps.jobs.lifecycle import leases
from apps.jobs.queue import claimable
from apps.policies.models import WorkloadClass


@dataclass(frozen=True)
class GroupDemand:
    groups: dict[GroupKind, int]
    """The number of groups needed of each kind that the host may serve, the kind with the longest wait first."""
    limits: dict[GroupKind, int]
    """The number of concurrent jobs in one group of each kind."""
    max_groups: int
    lacks_release: bool
    """True if the host lacks the active release of some class."""


def calculate(
    host: Host, classes: Sequence[WorkloadClass], in_force: LimitsInForce, startup_kind: GroupKind | None
) -> GroupDemand:
    releases = hosts.get_releases(host, classes, in_force)
    reserved = in_force.reservations.get(host.pk)
    # `allowed` has each class's limits by release. The classes in `at_limit` get groups for their whole limit.
    if reserved and reserved.is_held:
        reservation_id, queue = reserved.id, claimable.for_trials(host.pk, reserved.id)
        allowed = {workload_class.pk: reserved.get_limits_by_release(workload_class.pk) for workload_class in classes}
        # Keep a trial's groups open while it is idle, or it would not run with the layout that it asked for.
        at_limit = set(allowed)
    else:
        reservation_id, queue = None, claimable.for_region(host.region_id, lacks_sandbox=host.sandboxed is False)
        allowed = {}
        for workload_class in classes:
            by_release = in_force.get_limits_by_release(host, workload_class)
            allowed[workload_class.pk] = {pk: limit for pk, limit in by_release.items() if pk in releases.installed}
        peaks = Peak.objects.filter(region=host.region_id, warm_from__lte=Now(), ends_at__gt=Now())
        at_limit = set(peaks.values_list("workload_class", flat=True)) if host.mode == Mode.SERVING else set()

    largest_limit = max((limit.per_host for by_release in allowed.values() for limit in by_release.values()), default=0)
    waiting = queue.count_waiting(largest_limit) if reservation_id or host.mode == Mode.SERVING else {}
    if in_force.restraints and not reservation_id:  # a recovery's trial jobs run in the class's ordinary groups
        waiting = claimable.for_trials(host.pk, None).count_waiting(largest_limit) | waiting
    running = Counter(leases.holding_slots().filter(group__host=host).values_list("job__workload_class", flat=True))
    pools = {workload_class.pk: workload_class.pool for workload_class in classes}
    demands: dict[GroupKind, list[ClassJobs]] = defaultdict(list)
    groups_at_limit = 0
    for class_id in [pk for pk in dict.fromkeys([*waiting, *pools]) if pk in pools]:
        pool = pools[class_id]
        # A single-job browser drains once it has its job, so only queued jobs need a new one.
        jobs = (waiting[class_id][1] if class_id in waiting else 0) + (running[class_id] if pool else 0)
        for release_id, limit in allowed[class_id].items():
            is_at_limit = class_id in at_limit and bool(pool or not reservation_id)
            group_limit = limit if pool else replace(limit, per_group=1)
            kind = GroupKind(release_id, pool, reservation_id)
            demands[kind].append(ClassJobs(limit.per_host if is_at_limit else jobs, group_limit))
            groups_at_limit = max(groups_at_limit, count_groups_needed([ClassJobs(limit.per_host, group_limit)]))

    groups = {kind: count_groups_needed(kind_demands) for kind, kind_demands in demands.items()}
    limits = {kind: max(demand.limit.per_group for demand in kind_demands) for kind, kind_demands in demands.items()}
    if startup_kind:
        groups = {startup_kind: 0} | groups | {startup_kind: max(1, groups.get(startup_kind, 0))}
        limits.setdefault(startup_kind, 1)
    max_groups = get_max_groups(host.provisional_limit, groups_at_limit)
    return GroupDemand(groups, limits, max_groups, lacks_release=bool(releases.missing))

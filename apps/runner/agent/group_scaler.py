"""Open, resize, drain and retire a host's groups, and replace the django-q2 cluster that runs them if it sticks."""

import logging
import time
from collections.abc import Collection, Sequence

from django.conf import settings
from django.db import transaction

from apps.core.events import event_log
from apps.core.states import Mode
from apps.core.system.processes import ProcessRef
from apps.fleet import group_planning, groups, hosts, limits_in_force, memory_margins
from apps.fleet.group_planning import GroupKind, GroupLoad, GroupPhase
from apps.fleet.limits_in_force import LiveReservation
from apps.fleet.models import OPERATIONAL_STATES, Group, GroupState, Host, HostState, Level
from apps.jobs.trials import reservations
from apps.runner.agent import group_demand, resource_usage
from apps.runner.agent.reconciliation import GroupSnapshot
from apps.runner.djangoq import broker
from apps.runner.djangoq.cluster import Cluster, ClusterProcess

logger = logging.getLogger(__name__)

PICKUP_TIMEOUT_S = 4
"""If no worker has started a pending group after this long, the cluster is stuck."""
CLUSTER_START_TIMEOUT_S = 30
MAX_BACKOFF_S = 30
MEMORY_CHECK_INTERVAL_S = 3 * settings.READING_PERIOD_S
TASK_MODULE = "apps.runner.tasks"
_DOES_NOT_START = "Its browser does not start."


def _get_kind(group: Group) -> GroupKind:
    return GroupKind(group.release_id, group.pool, group.reservation_id)


def _get_phase(group: Group) -> GroupPhase:
    if group.state in (GroupState.PENDING, GroupState.STARTING):
        return GroupPhase.STARTING
    if group.state != GroupState.ACTIVE:
        return GroupPhase.LEAVING
    if group.mode == Mode.PAUSED:
        return GroupPhase.PAUSED
    return GroupPhase.RETIRING if group.reason else GroupPhase.SERVING


def _get_load(snapshot: GroupSnapshot) -> GroupLoad:
    group = snapshot.group
    return GroupLoad(group.pk, _get_kind(group), _get_phase(group), snapshot.busy, snapshot.age_s)


class GroupScaler:
    def __init__(self, host: Host, forked: ClusterProcess | None) -> None:
        """The first cluster runs in the `forked` process. The agent has threads by the time that it needs another."""
        workers = group_planning.get_max_groups(host.provisional_limit)
        self._cluster = Cluster(host.queue, workers, preload=[TASK_MODULE], forked=forked)
        self._trial_clusters: dict[int, Cluster] = {}
        """By reservation id. Such a cluster exists only during its reservation, since it uses 100 MB."""
        self._host = host
        self._cluster_has_worked = False
        self._launch_backoffs: dict[int, tuple[int, float]] = {}
        """By release id: the number of consecutive failed launches, and the earliest time for the next one."""
        self._launching: set[int] = set()
        self._memory_check_at = time.monotonic() + MEMORY_CHECK_INTERVAL_S
        self._memory_sampler = resource_usage.MemorySampler()

    @property
    def clusters(self) -> list[Cluster]:
        return [self._cluster, *self._trial_clusters.values()]

    def processes(self) -> list[ProcessRef]:
        return [ref for cluster in self.clusters for ref in cluster.members()]

    def scale(
        self, snapshots: Sequence[GroupSnapshot], startup_kind: GroupKind | None, *, is_database_stable: bool
    ) -> bool:
        """Open, resize and drain groups to match demand. Return true if nothing is changing or wrong."""
        host = self._host
        classes, in_force = hosts.get_eligible_classes(host), limits_in_force.load(host.region_id)
        memory_margins.update_breaches(host, classes, in_force)
        self._sync_trial_cluster(reserved := in_force.reservations.get(host.pk))
        self._track_launches({in_force.get_active_release_id(workload_class.pk) for workload_class in classes})
        if self._replace_cluster_if_stuck(snapshots, is_database_stable):
            return False
        is_out_of_service = host.mode in (Mode.DRAINING, Mode.RETIRED) or in_force.get_host_incident(host.pk, Level.OUT)
        if is_out_of_service and not reserved:
            for snapshot in snapshots:
                groups.close_if_pending(snapshot.group, "host_drained")
                groups.drain(snapshot.group, "host_drained")
            return False
        demand = group_demand.calculate(host, classes, in_force, startup_kind)
        hosts.update_standby(host, is_missing_release=demand.lacks_release)
        if demand.max_groups > self._cluster.workers:  # a limit has risen, and a cluster's size is fixed
            self._replace_cluster(snapshots, demand.max_groups)
            return False
        self._retire_old_groups(snapshots)
        loads = [_get_load(snapshot) for snapshot in snapshots]
        plan = group_planning.plan_groups(demand.groups, loads, demand.max_groups, may_launch=not host.shortage)
        for group in (snapshot.group for snapshot in snapshots):
            if group.pk in plan.drain:
                groups.close_if_pending(group, plan.drain[group.pk])
                groups.drain(group, plan.drain[group.pk] or group.reason)
            elif _get_kind(group) in demand.limits:
                groups.resize(group, demand.limits[_get_kind(group)])
        for kind in plan.open:
            failures, launch_at = self._launch_backoffs.get(kind.release_id, (0, 0))
            # A launch uses a whole core, so more launches than cores would all finish late.
            if time.monotonic() >= launch_at and len(self._launching) < (1 if failures else max(1, int(host.cpus))):
                self._launching.add(self._open_group(kind, demand.limits[kind]).pk)
        is_changing = plan.open or plan.drain or self._launching or reserved
        has_trouble = host.shortage or in_force.breaches or in_force.restraints or self._cluster.is_any_frozen
        return host.state in OPERATIONAL_STATES and not (is_changing or has_trouble)

    @transaction.atomic
    def _open_group(self, kind: GroupKind, limit: int) -> Group:
        group = groups.create_pending(self._host, kind, limit)
        broker.enqueue_task(self._host.queue, f"{TASK_MODULE}.run_group", group.pk)
        return group

    def _sync_trial_cluster(self, reserved: LiveReservation | None) -> None:
        for ended in self._trial_clusters.keys() - {reserved and reserved.id}:
            self._trial_clusters.pop(ended).kill()
        if reserved and not self._trial_clusters:
            self._trial_clusters[reserved.id] = Cluster(reservations.get_task_queue_name(reserved.id), 1)
            event_log.notify_hosts("cluster.added", self._host.name)  # the cluster begins after the next heartbeat

    def _retire_old_groups(self, snapshots: Sequence[GroupSnapshot]) -> None:
        if should_measure := time.monotonic() >= self._memory_check_at:
            self._memory_check_at = time.monotonic() + MEMORY_CHECK_INTERVAL_S
            self._memory_sampler.keep_only({snapshot.group.pk for snapshot in snapshots})
        for snapshot in snapshots:
            group = snapshot.group
            # A trial's groups are exempt, since a soak test measures this very growth.
            if _get_phase(group) != GroupPhase.SERVING or group.reservation_id:
                continue
            if should_measure:
                group.residual_bytes = self._memory_sampler.residual_bytes(group, is_idle=not snapshot.busy)
                group.save(update_fields=["residual_bytes"])
            if reason := group_planning.get_retirement_reason(snapshot.age_s, snapshot.jobs, group.residual_bytes):
                groups.retire(group, reason)

    def _track_launches(self, active: Collection[int]) -> None:
        """Back off while a release's browsers fail to start. A candidate's failures do not count against the host."""
        if not self._launching:
            return
        for group in self._host.groups.filter(pk__in=self._launching):
            self._cluster_has_worked |= group.started_at is not None
            failures, _ = self._launch_backoffs.get(group.release_id, (0, 0))
            if group.ready_at:
                self._launch_backoffs.pop(group.release_id, None)
                if group.release_id in active and self._host.note.startswith(_DOES_NOT_START):
                    hosts.set_note(self._host, "")
            elif not group.closed_at:
                continue
            elif group.started_at:
                wait_s = min(MAX_BACKOFF_S, 2 ** min(failures + 1, 10) / 4)
                self._launch_backoffs[group.release_id] = failures + 1, time.monotonic() + wait_s
                if group.release_id in active or self._host.state == HostState.STARTING:
                    hosts.set_note(self._host, f"{_DOES_NOT_START} {group.detail}".strip())
            self._launching.remove(group.pk)

    def _replace_cluster_if_stuck(self, snapshots: Sequence[GroupSnapshot], is_database_stable: bool) -> bool:
        """Replace the cluster if it has exited, is frozen or starts no tasks, and return true if it was replaced.

        django-q2 never recovers if the idle worker that reads its queue is killed. Running groups are not affected.
        """
        pending = [snapshot for snapshot in snapshots if snapshot.group.state == GroupState.PENDING]
        is_up = self._cluster_has_worked or time.monotonic() - self._cluster.started > CLUSTER_START_TIMEOUT_S
        is_stuck = is_database_stable and is_up and any(snapshot.age_s > PICKUP_TIMEOUT_S for snapshot in pending)
        group_processes = {ref for snapshot in snapshots for ref in snapshot.group.process_refs}
        is_frozen = self._cluster.frozen_s(exclude=group_processes) > PICKUP_TIMEOUT_S
        if not (is_stuck or is_frozen or self._cluster.has_exited):
            return False
        logger.warning("The django-q2 cluster has stopped taking tasks, and is being replaced.")
        self._replace_cluster(snapshots, self._cluster.workers)
        return True

    def _replace_cluster(self, snapshots: Sequence[GroupSnapshot], workers: int) -> None:
        for snapshot in snapshots:
            groups.close_if_pending(snapshot.group, "never_started")
        self._cluster.kill(sparing=[ref for group in groups.open_on(self._host) for ref in group.process_refs])
        self._cluster, self._cluster_has_worked = Cluster(self._host.queue, workers, preload=[TASK_MODULE]), False
        self._launching.clear()
        event_log.notify_hosts("cluster.replaced", self._host.name)  # the cluster begins after the next heartbeat

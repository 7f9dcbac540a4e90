"""Keeping a host's groups right: asking for them, retiring them, and mending the cluster that runs them."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from apps.core import events
from apps.core.states import Mode
from apps.fleet import eligibility, groups, hosts, planning, retirement
from apps.fleet.models import Group, GroupState, Host
from apps.fleet.planning import GroupLoad, Standing
from apps.jobs import queue
from apps.policies import releases
from apps.policies.models import WorkloadClass
from apps.runner import sampling
from apps.runner.cluster import Cluster
from apps.runner.reconciliation import Seen

logger = logging.getLogger(__name__)

PICK_UP_S = 4
"""A group that no worker has taken by then shows that the cluster is wedged."""
CLUSTER_START_S = 30
LONGEST_BACKOFF_S = 30
WEIGH_S = 15


def classes_for(host: Host) -> list[WorkloadClass]:
    classes = WorkloadClass.objects.filter(class_routes__region=host.region_id).select_related("isolation")
    return [it for it in classes.defer("representative").order_by("pk") if eligibility.may_run(host, it)]


def _standing(group: Group) -> Standing:
    if group.state in (GroupState.PENDING, GroupState.STARTING):
        return Standing.STARTING
    if group.state != GroupState.ACTIVE:
        return Standing.LEAVING
    if group.mode == Mode.PAUSED:
        return Standing.PAUSED
    return Standing.RETIRING if group.reason else Standing.SERVING


class Provider:
    def __init__(self, host: Host) -> None:
        self.cluster = Cluster(host)
        self._host = host
        self._cluster_has_worked = False
        self._launch_at = 0.0
        self._launch_failures = 0
        self._launching: set[int] = set()
        self._weigh_at = time.monotonic() + WEIGH_S

    def provide(self, seen: Sequence[Seen], trial_pool: str | None, *, had_time: bool) -> None:
        """`had_time`: the database has been there long enough for a worker to have taken a task."""
        self._count_launches()
        if self._mend_cluster(seen, had_time):
            return
        if self._host.mode in (Mode.DRAINING, Mode.RETIRED):
            for it in seen:
                groups.abandon(it.group, "host_drained")
                groups.drain(it.group, "host_drained")
            return
        self._retire_worn(seen)
        loads = [GroupLoad(it.group.pk, it.group.pool, _standing(it.group), it.busy, it.age_s) for it in seen]
        waiting = self._waiting_by_pool(trial_pool)
        plan = planning.plan(waiting, loads, self._host.limit, may_launch=not self._host.shortage)
        for it in seen:
            if it.group.pk in plan.drain:
                groups.drain(it.group, plan.drain[it.group.pk] or it.group.reason)
        if plan.open and time.monotonic() >= self._launch_at:
            release = releases.active()
            assert release is not None, "a host joins only when it holds the active release"
            # A launch takes a core to itself, and those that run at once all end late.
            at_once = 1 if self._launch_failures else max(1, int(self._host.cpus))
            for pool in plan.open[: max(0, at_once - len(self._launching))]:
                self._launching.add(self.cluster.open_group(release, pool).pk)

    def _waiting_by_pool(self, trial_pool: str | None) -> dict[str, int]:
        pools = {it.pk: it.isolation.shared_pool for it in classes_for(self._host)}
        waiting = Counter([] if trial_pool is None else [trial_pool])
        if self._host.mode == Mode.SERVING:
            for class_id, (_, count) in queue.heads(self._host.region_id, self._host.limit).items():
                if class_id in pools:
                    waiting[pools[class_id]] += count
        return {pool: waiting[pool] for pool in [*waiting, *pools.values()]}

    def _retire_worn(self, seen: Sequence[Seen]) -> None:
        if weigh := time.monotonic() >= self._weigh_at:
            self._weigh_at = time.monotonic() + WEIGH_S
        for it in seen:
            group = it.group
            if _standing(group) != Standing.SERVING:
                continue
            if weigh:
                group.residual_bytes = sampling.residual_bytes(group, is_idle=not it.busy)
                group.save(update_fields=["residual_bytes"])
            if reason := retirement.reason(it.age_s, it.jobs, group.residual_bytes):
                groups.retire(group, reason)

    def _count_launches(self) -> None:
        """Backs off while browsers fail to start."""
        if not self._launching:
            return
        for group in self._host.groups.filter(pk__in=self._launching):
            self._cluster_has_worked |= group.started_at is not None
            if group.ready_at:
                if self._launch_failures:
                    hosts.explain(self._host, "")
                self._launch_failures = 0
            elif not group.closed_at:
                continue
            elif group.started_at:
                self._launch_failures += 1
                hosts.explain(self._host, f"Its browser does not start. {group.detail}".strip())
                self._launch_at = time.monotonic() + min(LONGEST_BACKOFF_S, 2 ** min(self._launch_failures, 10) / 4)
            self._launching.remove(group.pk)

    def _mend_cluster(self, seen: Sequence[Seen], had_time: bool) -> bool:
        """Killing the idle worker that reads the queue wedges a cluster for good. Groups that run are left running."""
        pending = [it for it in seen if it.group.state == GroupState.PENDING]
        is_up = self._cluster_has_worked or time.monotonic() - self.cluster.started > CLUSTER_START_S
        is_wedged = had_time and is_up and any(it.age_s > PICK_UP_S for it in pending)
        is_frozen = self.cluster.frozen_s(but_for={ref for it in seen for ref in it.group.process_refs}) > PICK_UP_S
        if not (is_wedged or is_frozen or self.cluster.has_exited):
            return False
        logger.warning("The django-q2 cluster has stopped taking tasks, and is being replaced.")
        for it in pending:
            groups.abandon(it.group, "never_started")
        self.cluster.kill(sparing=[ref for group in groups.open_on(self._host) for ref in group.process_refs])
        self.cluster, self._cluster_has_worked = Cluster(self._host), False
        self._launching.clear()
        events.wake_hosts("cluster.replaced", self._host.name)  # it begins with the next heartbeat
        return True

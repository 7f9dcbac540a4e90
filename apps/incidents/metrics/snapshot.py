"""A snapshot of the fleet's current state, and the gauges read from it. A host that is not reporting has no gauges."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from django.db.models import Count, Min, Q
from django.db.models.functions import Now

from apps.core.states import Mode
from apps.fleet import eligibility, limits_in_force, memory_margins
from apps.fleet.hosts import IS_LIVE
from apps.fleet.limits import EffectiveLimit
from apps.fleet.limits_in_force import LimitsInForce
from apps.fleet.models import HEARTBEAT_TIMEOUT, Group, GroupState, Host, HostState
from apps.incidents import periods
from apps.incidents.models import Scope
from apps.jobs.models import Job, Lease
from apps.jobs.queue import wait_reasons
from apps.jobs.queue.wait_reasons import WaitingFor
from apps.policies.models import ClassRoute, WorkloadClass


class QueueStats(NamedTuple):
    due: int = 0
    queued: int = 0
    """Includes jobs that are not due yet."""
    age_s: float = 0
    """Counted from `due_at`, because a job in its retry backoff is not waiting for the fleet."""


class SlotCount(NamedTuple):
    class_id: int | None
    """None for trial jobs."""
    host_id: int
    group_id: int
    context: str
    taken: int


@dataclass
class FleetSnapshot:
    """The fleet's state at one time. Each part is queried when it is first used, and then cached."""

    at: datetime
    _limits_by_region: dict[int, LimitsInForce] = field(default_factory=dict, init=False)

    @cached_property
    def _liveness(self) -> dict[Host, bool]:
        hosts = Host.objects.select_related("region").annotate(is_live=IS_LIVE).order_by("name")
        return {host: host.is_live for host in hosts}

    @cached_property
    def hosts(self) -> list[Host]:
        return list(self._liveness)

    @cached_property
    def groups(self) -> list[Group]:
        return list(Group.objects.exclude(state=GroupState.CLOSED).order_by("pk"))

    @cached_property
    def class_routes(self) -> list[ClassRoute]:
        class_routes = ClassRoute.objects.select_related("workload_class__isolation", "route", "region")
        return list(class_routes.defer("workload_class__representative").order_by("workload_class__name", "position"))

    @cached_property
    def classes(self) -> list[WorkloadClass]:
        return list(dict.fromkeys(class_route.workload_class for class_route in self.class_routes))

    @cached_property
    def queues(self) -> dict[int, QueueStats]:
        by_class = Job.objects.queued().without_trials().values_list("workload_class")
        is_due = Q(due_at__lte=Now())
        rows = by_class.annotate(due=Count("due_at", filter=is_due), total=Count("*"), age=Now() - Min("due_at"))
        stats = {class_id: QueueStats(due, total, max(0, age.total_seconds())) for class_id, due, total, age in rows}
        return defaultdict(QueueStats, stats)

    @cached_property
    def slots(self) -> list[SlotCount]:
        leases = Lease.objects.filter(released_at=None)
        rows = leases.values_list("attempt__counts_for", "attempt__host", "attempt__group", "context")
        return [SlotCount(*row) for row in rows.annotate(taken=Count("*"))]

    @cached_property
    def _releases(self) -> set[tuple[int, int]]:
        return set(Host.releases.through.objects.values_list("host", "release"))

    def get_limits(self, region_id: int) -> LimitsInForce:
        if region_id not in self._limits_by_region:
            self._limits_by_region[region_id] = limits_in_force.load(region_id)
        return self._limits_by_region[region_id]

    def count_running(self, by: str) -> Counter[int]:
        """Count the slots in use, grouped by `class_id`, `host_id` or `group_id`."""
        running: Counter[int] = Counter()
        for slots in self.slots:
            running[getattr(slots, by)] += slots.taken
        return running

    def get_current_limit(self, host: Host, workload_class: WorkloadClass) -> EffectiveLimit:
        return self.get_limits(host.region_id).get_current_limit(host, workload_class.pk)

    def get_configured_limit(self, host: Host, workload_class: WorkloadClass) -> EffectiveLimit:
        return self.get_limits(host.region_id).get_configured_limit(host, workload_class.pk)

    def get_stopping_incident(self, host: Host) -> int | None:
        return self.get_limits(host.region_id).get_stopping_incident(host.pk)

    def is_reporting(self, host: Host) -> bool:
        """Return true if the host sends heartbeats. Unlike a live host, it may still be starting or be stopping."""
        return host.state not in (HostState.STOPPED, HostState.LOST) and self.at - host.heartbeat_at < HEARTBEAT_TIMEOUT

    def is_live(self, host: Host) -> bool:
        return self._liveness[host]

    def is_reserved(self, host: Host) -> bool:
        return host.pk in self.get_limits(host.region_id).reservations

    def is_unhindered(self, host: Host) -> bool:
        """Return true if the host is live, and no shortage, reservation or incident stops it."""
        return self.is_live(host) and not (host.shortage or self.is_reserved(host) or self.get_stopping_incident(host))

    def is_available(self, host: Host) -> bool:
        """Return true if the host could start a job now."""
        return host.mode == Mode.SERVING and self.is_unhindered(host)

    def has_release(self, host: Host, workload_class: WorkloadClass) -> bool:
        return (host.pk, self.get_limits(host.region_id).get_active_release_id(workload_class.pk)) in self._releases

    def is_suspended(self, workload_class: WorkloadClass) -> bool:
        """Return true if someone has paused the class, or paused, drained or reserved all of its hosts."""
        hosts = list(filter(self.is_reporting, self.get_hosts_for(workload_class)))
        has_no_free_host = all(host.mode != Mode.SERVING or self.is_reserved(host) for host in hosts)
        return workload_class.mode == Mode.PAUSED or (bool(hosts) and has_no_free_host)

    def is_on_trial(self, host: Host) -> bool:
        return self.is_reserved(host) or any(group.host_id == host.pk and group.reservation_id for group in self.groups)

    def get_groups_on(self, host_id: int | None) -> list[Group]:
        """Return the host's open groups, except those for trial jobs."""
        return [group for group in self.groups if group.host_id == host_id and not group.reservation_id]

    def get_class_routes(self, workload_class: WorkloadClass) -> list[ClassRoute]:
        return [row for row in self.class_routes if row.workload_class_id == workload_class.pk]

    def get_classes_on(self, host: Host) -> list[WorkloadClass]:
        in_region = (row.workload_class for row in self.class_routes if row.region_id == host.region_id)
        return [workload_class for workload_class in in_region if eligibility.may_run(host, workload_class)]

    def get_hosts_for(self, workload_class: WorkloadClass, region_id: int | None = None) -> list[Host]:
        """Return the hosts that may run the class, live or not, in one of its regions or in all of them."""
        regions = {row.region_id for row in self.get_class_routes(workload_class) if region_id in (None, row.region_id)}
        in_regions = (host for host in self.hosts if host.region_id in regions and host.mode != Mode.RETIRED)
        return [host for host in in_regions if eligibility.may_run(host, workload_class)]

    def get_memory_threshold(self, host: Host) -> float:
        return memory_margins.get_emergency_threshold(host, self.get_classes_on(host), self.get_limits(host.region_id))


def read_gauges(fleet: FleetSnapshot) -> dict[tuple[str, str], dict[str, float]]:
    """Return the gauges by scope and subject. An idle class has none."""
    gauges: dict[tuple[str, str], dict[str, float]] = {}
    running, starved_counts = fleet.count_running("class_id"), _count_starved_classes(fleet)
    for workload_class in fleet.classes:
        if (queue := fleet.queues[workload_class.pk]).queued or running[workload_class.pk]:
            gauges[Scope.CLASS, workload_class.name] = {
                "queued": queue.due,
                "scheduled": queue.queued - queue.due,
                "queue_age_s": round(queue.age_s, 1),
                "running": running[workload_class.pk],
                "keeps_out": starved_counts[workload_class.pk],
                **({"told_to_wait": 1} if fleet.is_suspended(workload_class) else {}),
            }
    on_host, in_group = fleet.count_running("host_id"), fleet.count_running("group_id")
    for host in filter(fleet.is_reporting, fleet.hosts):
        groups = fleet.get_groups_on(host.pk)
        gauges[Scope.HOST, host.name] = _read_host_gauges(fleet, host, groups, on_host[host.pk])
        for group in groups:
            if group.pool and group.residual_bytes is not None:
                key = Scope.GROUP, str(group.pk)
                gauges[key] = {"residual_bytes": group.residual_bytes, "running": in_group[group.pk]}
    return gauges


def _read_host_gauges(fleet: FleetSnapshot, host: Host, groups: Sequence[Group], running: int) -> dict[str, float]:
    levels: Mapping[str, float | None] = {
        "is_available": int(fleet.is_available(host)),
        "is_short": int(host.short_since is not None and host.shortage not in ("disk", "processes")),
        "on_trial": 1 if fleet.is_on_trial(host) else None,
        "running": running,
        "memory_share": host.memory_share,
        "emergency_memory": fleet.get_memory_threshold(host),
        "residual_bytes": sum(group.residual_bytes or 0 for group in groups),
        "cpu_busy": host.cpu_busy,
        "cpu_pressure": host.cpu_pressure,
    }
    return {name: round(value, 4) for name, value in levels.items() if value is not None}


def _count_starved_classes(fleet: FleetSnapshot) -> Counter[int]:
    """Count, for each class, the other classes that wait for a slot on hosts where it holds every slot."""
    starved_counts: Counter[int] = Counter()
    running = fleet.count_running("class_id")
    for starved in fleet.classes:
        if running[starved.pk] or fleet.queues[starved.pk].age_s < periods.to_seconds(2):
            continue
        host_ids = {host.pk for host in fleet.get_hosts_for(starved)}
        holders = {slots.class_id for slots in fleet.slots if slots.host_id in host_ids}
        if len(holders) == 1 and (holder := holders.pop()):
            oldest = starved.jobs.queued().without_trials().order_by("due_at")[:1]
            if WaitingFor.SLOT in wait_reasons.get_wait_reasons(oldest).values():
                starved_counts[holder] += 1
    return starved_counts

"""A snapshot of the fleet's current state, and the gauges read from it. A host that is not reporting has no gauges."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from apps.core.db import raw_sql
from apps.core.states import Mode
from apps.fleet import eligibility, limits_in_force, memory_margins
from apps.fleet.limits_in_force import LimitsInForce
from apps.fleet.models import HEARTBEAT_TIMEOUT, OPERATIONAL_STATES, Group, GroupState, Host, HostState
from apps.incidents import periods
from apps.incidents.models import Scope
from apps.jobs.models import Job, JobState
from apps.jobs.queue import wait_reasons
from apps.jobs.queue.wait_reasons import WaitingFor
from apps.policies.models import ClassRoute, WorkloadClass

# Age counts from `due_at`, because a job in its retry backoff is not waiting for the fleet.
_QUEUES = """
    SELECT workload_class_id, count(*) FILTER (WHERE due_at <= statement_timestamp()), count(*),
           greatest(0, extract(epoch FROM statement_timestamp() - min(due_at)))::float
    FROM jobs_job WHERE state = 'queued' AND trial_host_id IS NULL GROUP BY 1
"""
_SLOTS = """
    SELECT attempt.counts_for_id, attempt.host_id, attempt.group_id, lease.context, count(*)
    FROM jobs_lease lease JOIN jobs_attempt attempt ON attempt.id = lease.attempt_id
    WHERE lease.released_at IS NULL GROUP BY 1, 2, 3, 4
"""
_HOSTS = Host.objects.select_related("region").order_by("name")
_GROUPS = Group.objects.exclude(state=GroupState.CLOSED).order_by("pk")
_RELEASES = Host.releases.through.objects.values_list("host", "release")
_CLASS_ROUTES = (
    ClassRoute.objects.select_related("workload_class__isolation", "route", "region")
    .defer("workload_class__representative")
    .order_by("workload_class__name", "position")
)


class QueueStats(NamedTuple):
    due: int = 0
    queued: int = 0
    """Includes jobs that are not due yet."""
    age_s: float = 0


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

    @cached_property
    def hosts(self) -> list[Host]:
        return list(_HOSTS.all())

    @cached_property
    def groups(self) -> list[Group]:
        return list(_GROUPS.all())

    @cached_property
    def class_routes(self) -> list[ClassRoute]:
        return list(_CLASS_ROUTES.all())

    @cached_property
    def classes(self) -> list[WorkloadClass]:
        return list(dict.fromkeys(class_route.workload_class for class_route in self.class_routes))

    @cached_property
    def queues(self) -> dict[int, QueueStats]:
        return defaultdict(QueueStats, {class_id: QueueStats(*row) for class_id, *row in raw_sql.fetch_all(_QUEUES)})

    @cached_property
    def slots(self) -> list[SlotCount]:
        return [SlotCount(*row) for row in raw_sql.fetch_all(_SLOTS)]

    @cached_property
    def _releases(self) -> set[tuple[int, int]]:
        return set(_RELEASES.all())

    @cached_property
    def _limits_by_region(self) -> dict[int, LimitsInForce]:
        return {}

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

    def is_reporting(self, host: Host) -> bool:
        return host.state not in (HostState.STOPPED, HostState.LOST) and self.at - host.heartbeat_at < HEARTBEAT_TIMEOUT

    def is_available(self, host: Host) -> bool:
        """Return true if the host could start a job now."""
        in_force = self.get_limits(host.region_id)
        is_serving = self.is_reporting(host) and host.state in OPERATIONAL_STATES and host.mode == Mode.SERVING
        return is_serving and not (
            host.shortage or host.pk in in_force.reservations or in_force.get_stopping_incident(host.pk)
        )

    def has_release(self, host: Host, workload_class: WorkloadClass) -> bool:
        return (host.pk, self.get_limits(host.region_id).get_active_release_id(workload_class.pk)) in self._releases

    def is_suspended(self, workload_class: WorkloadClass) -> bool:
        """Return true if someone has paused the class, or paused, drained or reserved all of its hosts."""
        hosts = list(filter(self.is_reporting, self.get_hosts_for(workload_class)))
        is_taken = [
            host.mode != Mode.SERVING or host.pk in self.get_limits(host.region_id).reservations for host in hosts
        ]
        return workload_class.mode == Mode.PAUSED or (bool(hosts) and all(is_taken))

    def is_on_trial(self, host: Host) -> bool:
        has_groups = any(group.host_id == host.pk and group.reservation_id for group in self.groups)
        return has_groups or host.pk in self.get_limits(host.region_id).reservations

    def get_classes_on(self, host: Host) -> list[WorkloadClass]:
        here = (
            class_route.workload_class for class_route in self.class_routes if class_route.region_id == host.region_id
        )
        return [workload_class for workload_class in here if eligibility.may_run(host, workload_class)]

    def get_hosts_for(self, workload_class: WorkloadClass) -> list[Host]:
        regions = {
            class_route.region_id
            for class_route in self.class_routes
            if class_route.workload_class_id == workload_class.pk
        }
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
        groups = [group for group in fleet.groups if group.host_id == host.pk and not group.reservation_id]
        gauges[Scope.HOST, host.name] = _read_host_gauges(fleet, host, groups, on_host[host.pk])
        for group in groups:
            if group.pool and group.residual_bytes is not None:
                levels = {"residual_bytes": group.residual_bytes, "running": in_group[group.pk]}
                gauges[Scope.GROUP, str(group.pk)] = dict(levels)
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
            queued = Job.objects.filter(workload_class=starved, state=JobState.QUEUED, trial_host=None)
            starved_counts[holder] += (
                WaitingFor.SLOT in wait_reasons.get_wait_reasons(queued.order_by("due_at")[:1]).values()
            )
    return starved_counts

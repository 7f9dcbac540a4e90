"""How things stand now. A host that is not heard from has no levels: no sample means unknown."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from apps.core.db import raw_sql
from apps.core.db.compiled import Compiled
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

# From `due_at`: a job that waits out the back-off of its retry is not waiting for the fleet.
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
_HOSTS = Compiled(Host.objects.select_related("region").order_by("name"))
_GROUPS = Compiled(Group.objects.exclude(state=GroupState.CLOSED).order_by("pk"))
_RELEASES = Compiled(Host.releases.through.objects.values_list("host", "release"))
_CLASS_ROUTES = Compiled(
    ClassRoute.objects.select_related("workload_class__isolation", "route", "region")
    .defer("workload_class__representative")
    .order_by("workload_class__name", "position")
)


class QueueStats(NamedTuple):
    due: int = 0
    queued: int = 0
    """With those whose time has not come."""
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
    """Each part is read when it is first needed, and once."""

    at: datetime

    @cached_property
    def hosts(self) -> list[Host]:
        return _HOSTS()

    @cached_property
    def groups(self) -> list[Group]:
        return _GROUPS()

    @cached_property
    def class_routes(self) -> list[ClassRoute]:
        return _CLASS_ROUTES()

    @cached_property
    def classes(self) -> list[WorkloadClass]:
        return list(dict.fromkeys(it.workload_class for it in self.class_routes))

    @cached_property
    def queues(self) -> dict[int, QueueStats]:
        return defaultdict(QueueStats, {class_id: QueueStats(*row) for class_id, *row in raw_sql.fetch_all(_QUEUES)})

    @cached_property
    def slots(self) -> list[SlotCount]:
        return [SlotCount(*row) for row in raw_sql.fetch_all(_SLOTS)]

    @cached_property
    def _releases(self) -> set[tuple[int, int]]:
        return set(_RELEASES())

    @cached_property
    def _limits_by_region(self) -> dict[int, LimitsInForce]:
        return {}

    def get_limits(self, region_id: int) -> LimitsInForce:
        if region_id not in self._limits_by_region:
            self._limits_by_region[region_id] = limits_in_force.load(region_id)
        return self._limits_by_region[region_id]

    def count_running(self, by: str) -> Counter[int]:
        """By `class_id`, `host_id` or `group_id`."""
        running: Counter[int] = Counter()
        for it in self.slots:
            running[getattr(it, by)] += it.taken
        return running

    def is_reporting(self, host: Host) -> bool:
        return host.state not in (HostState.STOPPED, HostState.LOST) and self.at - host.heartbeat_at < HEARTBEAT_TIMEOUT

    def is_available(self, host: Host) -> bool:
        """It could start a job now."""
        in_force = self.get_limits(host.region_id)
        is_serving = self.is_reporting(host) and host.state in OPERATIONAL_STATES and host.mode == Mode.SERVING
        return is_serving and not (
            host.shortage or host.pk in in_force.reservations or in_force.get_stopping_incident(host.pk)
        )

    def has_release(self, host: Host, workload_class: WorkloadClass) -> bool:
        return (host.pk, self.get_limits(host.region_id).get_active_release_id(workload_class.pk)) in self._releases

    def is_suspended(self, workload_class: WorkloadClass) -> bool:
        """Someone has paused it, or paused, drained or reserved all of its hosts."""
        hosts = list(filter(self.is_reporting, self.get_hosts_for(workload_class)))
        is_taken = [it.mode != Mode.SERVING or it.pk in self.get_limits(it.region_id).reservations for it in hosts]
        return workload_class.mode == Mode.PAUSED or (bool(hosts) and all(is_taken))

    def is_on_trial(self, host: Host) -> bool:
        has_groups = any(it.host_id == host.pk and it.reservation_id for it in self.groups)
        return has_groups or host.pk in self.get_limits(host.region_id).reservations

    def get_classes_on(self, host: Host) -> list[WorkloadClass]:
        here = (it.workload_class for it in self.class_routes if it.region_id == host.region_id)
        return [it for it in here if eligibility.may_run(host, it)]

    def get_hosts_for(self, workload_class: WorkloadClass) -> list[Host]:
        regions = {it.region_id for it in self.class_routes if it.workload_class_id == workload_class.pk}
        there = (it for it in self.hosts if it.region_id in regions and it.mode != Mode.RETIRED)
        return [it for it in there if eligibility.may_run(it, workload_class)]

    def get_memory_threshold(self, host: Host) -> float:
        return memory_margins.get_emergency_threshold(host, self.get_classes_on(host), self.get_limits(host.region_id))


def read_gauges(fleet: FleetSnapshot) -> dict[tuple[str, str], dict[str, float]]:
    """By scope and subject. A class with no work has none."""
    found: dict[tuple[str, str], dict[str, float]] = {}
    running, hogs = fleet.count_running("class_id"), _count_starved_classes(fleet)
    for it in fleet.classes:
        if (queue := fleet.queues[it.pk]).queued or running[it.pk]:
            found[Scope.CLASS, it.name] = {
                "queued": queue.due,
                "scheduled": queue.queued - queue.due,
                "queue_age_s": round(queue.age_s, 1),
                "running": running[it.pk],
                "keeps_out": hogs[it.pk],
                **({"told_to_wait": 1} if fleet.is_suspended(it) else {}),
            }
    on_host, in_group = fleet.count_running("host_id"), fleet.count_running("group_id")
    for host in filter(fleet.is_reporting, fleet.hosts):
        groups = [it for it in fleet.groups if it.host_id == host.pk and not it.reservation_id]
        found[Scope.HOST, host.name] = _read_host_gauges(fleet, host, groups, on_host[host.pk])
        for group in groups:
            if group.pool and group.residual_bytes is not None:
                levels = {"residual_bytes": group.residual_bytes, "running": in_group[group.pk]}
                found[Scope.GROUP, str(group.pk)] = dict(levels)
    return found


def _read_host_gauges(fleet: FleetSnapshot, host: Host, groups: Sequence[Group], running: int) -> dict[str, float]:
    levels: Mapping[str, float | None] = {
        "is_available": int(fleet.is_available(host)),
        "is_short": int(host.short_since is not None and host.shortage not in ("disk", "processes")),
        "on_trial": 1 if fleet.is_on_trial(host) else None,
        "running": running,
        "memory_share": host.memory_share,
        "emergency_memory": fleet.get_memory_threshold(host),
        "residual_bytes": sum(it.residual_bytes or 0 for it in groups),
        "cpu_busy": host.cpu_busy,
        "cpu_pressure": host.cpu_pressure,
    }
    return {name: round(value, 4) for name, value in levels.items() if value is not None}


def _count_starved_classes(fleet: FleetSnapshot) -> Counter[int]:
    """For each class, how many others wait for a slot on hosts where it has every one."""
    hogs: Counter[int] = Counter()
    running = fleet.count_running("class_id")
    for starved in fleet.classes:
        if running[starved.pk] or fleet.queues[starved.pk].age_s < periods.to_seconds(2):
            continue
        its_hosts = {it.pk for it in fleet.get_hosts_for(starved)}
        holders = {it.class_id for it in fleet.slots if it.host_id in its_hosts}
        if len(holders) == 1 and (holder := holders.pop()):
            queued = Job.objects.filter(workload_class=starved, state=JobState.QUEUED, trial_host=None)
            hogs[holder] += WaitingFor.SLOT in wait_reasons.get_wait_reasons(queued.order_by("due_at")[:1]).values()
    return hogs

"""Query the evidence from which a class's backlog is diagnosed."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta

from django.db.models import F, Min, Q, Sum, Value

from apps.core.db import clock
from apps.core.failures import ErrorKind
from apps.core.states import Mode
from apps.fleet.models import GroupState, Host, HostState, Level, Shortage
from apps.incidents.diagnosis import bottlenecks
from apps.incidents.diagnosis.bottlenecks import BacklogEvidence, Bottleneck, Diagnosis, SlotTime, WaitCause
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.jobs.models import Attempt, Job, Lease
from apps.jobs.queue import ceilings
from apps.policies.models import ClassRoute, WorkloadClass

MAX_QUEUED_JOBS = 5000
"""Only the oldest jobs of a longer queue are examined."""
_RECENT_ATTEMPTS = 40
_IDENTITY_WINDOW = timedelta(seconds=30)


def get_diagnosis(workload_class: WorkloadClass, fleet: FleetSnapshot | None = None) -> Diagnosis:
    fleet = fleet or FleetSnapshot(clock.now())
    by_region = (_collect_evidence(fleet, class_route) for class_route in fleet.get_class_routes(workload_class))
    return bottlenecks.diagnose(workload_class.name, list(filter(None, by_region)))


def _get_waits(class_route: ClassRoute, now: datetime) -> dict[WaitCause | None, float]:
    """Return the total wait so far for each identity, and under None the rest.

    A job waits for its identity in proportion to how long that was recently leased. The rest is a wait for a slot.
    """
    queued = class_route.workload_class.jobs.queued().without_trials()
    oldest = queued.filter(region=class_route.region_id, due_at__lte=now).order_by("queued_at")[:MAX_QUEUED_JOBS]
    rows = Job.objects.filter(pk__in=oldest.values("pk")).values_list("identity__name")
    totals = list(rows.annotate(total=Sum(Value(now) - F("due_at")), first_due_at=Min("due_at")))
    since = {name: max(first_due_at, now - _IDENTITY_WINDOW) for name, _, first_due_at in totals if name}
    recent = Q(ended_at=None) | Q(ended_at__gt=now - _IDENTITY_WINDOW)
    leases = Lease.objects.filter(recent, identity__name__in=since)
    leased_share: dict[str, float] = defaultdict(float)
    for name, started_at, ended_at in leases.values_list("identity__name", "attempt__started_at", "ended_at"):
        if (overlap := min(ended_at or now, now) - max(started_at, since[name])) > timedelta():
            leased_share[name] += overlap / (now - since[name])
    waits: dict[WaitCause | None, float] = {None: 0}
    for name, total, _ in totals:
        identity_s = total.total_seconds() * min(1, leased_share[name])
        waits[None] += total.total_seconds() - identity_s
        waits[WaitCause(Bottleneck.IDENTITY, name or "")] = identity_s
    return {cause: seconds for cause, seconds in waits.items() if seconds > 0}


def _collect_evidence(fleet: FleetSnapshot, class_route: ClassRoute) -> BacklogEvidence | None:
    if not (waits := _get_waits(class_route, fleet.at)):
        return None
    workload_class = class_route.workload_class
    hosts = list(filter(fleet.is_reporting, fleet.get_hosts_for(workload_class, class_route.region_id)))
    hosts = [host for host in hosts if host.state != HostState.STOPPING and fleet.has_release(host, workload_class)]
    available = [
        host for host in hosts if fleet.is_available(host) and fleet.get_current_limit(host, workload_class).per_host
    ]
    if blocked_by := _find_blocker(fleet, class_route, hosts, available):
        return BacklogEvidence(waits, blocked_by)
    holders: Counter[int | None] = Counter()
    for slots in fleet.slots:
        if any(slots.host_id == host.pk for host in available):
            holders[slots.class_id] += slots.taken
    rivals = (other for other in fleet.classes if other != workload_class and holders[other.pk] > holders.total() / 2)
    busy = [host.cpu_busy for host in available if host.cpu_busy is not None]
    return BacklogEvidence(
        waits,
        ceiling=_find_ceiling(fleet, class_route, available, holders.total()),
        route=class_route.route.name,
        rival=next((rival.name for rival in rivals), ""),
        slot_time=_get_mean_slot_time(class_route, fleet.at),
        cpu_busy=statistics.fmean(busy) if busy else None,
    )


def _find_blocker(
    fleet: FleetSnapshot, class_route: ClassRoute, hosts: Sequence[Host], available: Sequence[Host]
) -> WaitCause | None:
    """Return what prevents all of the class's jobs from starting in the region, if anything does."""
    if class_route.workload_class.mode == Mode.PAUSED:
        return WaitCause(Bottleneck.PAUSE, "the class's pause")
    if available:
        return None
    serving = [host for host in hosts if host.mode == Mode.SERVING]
    if hosts and not serving:
        return WaitCause(Bottleneck.PAUSE, "the hosts' pause or drain")
    for host in serving:
        if reserved := fleet.get_limits(host.region_id).reservations.get(host.pk):
            return WaitCause(Bottleneck.PAUSE, reserved.purpose)
        threshold = fleet.get_configured_limit(host, class_route.workload_class).emergency_memory
        if host.shortage == Shortage.MEMORY or host.memory_share < threshold:
            return WaitCause(Bottleneck.MEMORY)
        if host.shortage == Shortage.PROCESSES:
            return WaitCause(Bottleneck.PROCESSES)
        if not fleet.is_live(host) or (host.note and fleet.get_stopping_incident(host)):
            return WaitCause(Bottleneck.LAUNCH)
        if incident := fleet.get_stopping_incident(host):
            return WaitCause(Bottleneck.INCIDENT, str(incident))
    return WaitCause(Bottleneck.HOSTS)


def _find_ceiling(
    fleet: FleetSnapshot, class_route: ClassRoute, available: Sequence[Host], taken: int
) -> WaitCause | None:
    """Return what limits starts before the hosts' slots run out, if anything does. `taken` counts their used slots."""
    workload_class, route = class_route.workload_class, class_route.route
    in_force = fleet.get_limits(class_route.region_id)
    class_id, running = workload_class.pk, fleet.count_running("class_id")[workload_class.pk]
    limits = [in_force.get_current_limit(host, class_id) for host in available]
    room = sum(limit.per_host for limit in limits)
    # A ceiling is briefly not reached between one job's end and the next one's start, but is still the bottleneck.
    if ceilings.is_route_at_ceiling(route) or (route.max_jobs is not None and route.max_jobs < room and taken < room):
        return WaitCause(Bottleneck.ROUTE, route.name)
    reduced = [in_force.get_host_incident(host.pk, Level.REDUCED) for host in available]
    if incident := in_force.get_class_incident(class_id, Level.REDUCED) or (all(reduced) and reduced[0]):
        return WaitCause(Bottleneck.INCIDENT, str(incident))
    if (ceiling := limits[0].ceiling) and ceiling < room and running >= ceiling - 1:
        return WaitCause(Bottleneck.SITE)  # a measurement showed that more concurrency gains nothing
    with_margin = [host for host in available if (host.pk, class_id) not in in_force.breaches]
    has_free_slots = taken < sum(in_force.get_configured_limit(host, class_id).per_host for host in available)
    # Below twice its emergency threshold, a host spaces out its starts.
    if has_free_slots and all(host.memory_share < 2 * host.emergency_memory for host in with_margin):
        return WaitCause(Bottleneck.MEMORY)
    if has_free_slots and all(host.pids and host.pids.headroom < 2 for host in available):
        return WaitCause(Bottleneck.PROCESSES)
    pool = workload_class.pool
    groups = [group for host in available for group in fleet.get_groups_on(host.pk) if group.pool == pool]
    is_launching = any(group.state in (GroupState.PENDING, GroupState.STARTING) for group in groups)
    open_slots = sum(group.limit for group in groups if group.state == GroupState.ACTIVE) + (0 if pool else running)
    if taken < room and (not open_slots or (is_launching and open_slots <= running)):
        return WaitCause(Bottleneck.LAUNCH)
    return None


def _get_slot_time(held: timedelta, timings: dict, traffic: dict, error_kind: str, *, has_proxy: bool) -> SlotTime:
    connecting_s = traffic["connect_ms"] / max(1, traffic["connected"]) / 1000 if has_proxy else 0
    outside_s, unanswered_s = traffic["waited_ms"] / 1000, 0
    # The gate records a wait only when it ends, so it has no figure for a site or proxy that never responded.
    if error_kind in (ErrorKind.TIMEOUT, ErrorKind.NETWORK) and not timings.get("work"):
        loading_s = timings.get("navigation", 0) / 1000
        if has_proxy and not traffic["connected"]:
            connecting_s = outside_s = loading_s
        unanswered_s = max(0, loading_s - outside_s)
    opening_s, closing_s = (timings.get(phase, 0) / 1000 for phase in ("context", "close"))
    return SlotTime(held.total_seconds(), opening_s, connecting_s, outside_s, closing_s, unanswered_s)


def _get_mean_slot_time(class_route: ClassRoute, now: datetime) -> SlotTime | None:
    attempts = Attempt.objects.filter(counts_for=class_route.workload_class_id, route=class_route.route_id)
    attempts = attempts.filter(started_at__gt=now - timedelta(hours=2), finished_at__gt=now - timedelta(minutes=10))
    latest = attempts.exclude(traffic={}).order_by("-started_at")[:_RECENT_ATTEMPTS]
    rows = latest.values_list(F("finished_at") - F("started_at"), "timings_ms", "traffic", "error_kind")
    times = [_get_slot_time(*row, has_proxy=bool(class_route.route.proxy_address)) for row in rows]
    return SlotTime(*map(statistics.fmean, zip(*times, strict=True))) if times else None

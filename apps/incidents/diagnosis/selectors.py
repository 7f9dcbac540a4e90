"""Query the evidence from which a class's backlog is diagnosed."""

import statistics
from collections import Counter
from collections.abc import Sequence

from apps.core.db import clock, raw_sql
from apps.core.failures import ErrorKind
from apps.core.states import Mode
from apps.fleet.models import OPERATIONAL_STATES, GroupState, Host, HostState, Level, Shortage
from apps.incidents.diagnosis import bottlenecks
from apps.incidents.diagnosis.bottlenecks import BacklogEvidence, Bottleneck, Diagnosis, SlotTime, WaitCause
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.jobs.queue import ceilings
from apps.policies.models import ClassRoute, WorkloadClass

MAX_QUEUED_JOBS = 5000
"""Only the oldest jobs of a longer queue are examined."""
_RECENT_ATTEMPTS = 40
_IDENTITY_WINDOW_S = 30
# A job waits for its identity in proportion to how long that was recently leased. The rest is a wait for a slot.
_WAITS = """
    SELECT identity.name, total_s, coalesce(extract(epoch FROM held) / nullif(span_s, 0), 0)::float
    FROM (
        SELECT identity_id, sum(wait_s) AS total_s, least(max(wait_s), %(lately_s)s) AS span_s
        FROM (
            SELECT identity_id, extract(epoch FROM statement_timestamp() - due_at)::float AS wait_s FROM jobs_job
            WHERE state = 'queued' AND trial_host_id IS NULL AND workload_class_id = %(class)s
              AND region_id = %(region)s AND due_at <= statement_timestamp()
            ORDER BY queued_at LIMIT %(oldest)s
        ) job GROUP BY identity_id
    ) waits
    LEFT JOIN identities_identity identity ON identity.id = identity_id,
    LATERAL (SELECT statement_timestamp() - make_interval(secs => span_s) AS since) lately,
    LATERAL (
        SELECT sum(coalesce(ended_at, statement_timestamp()) - greatest(started_at, since)) AS held
        FROM jobs_lease lease JOIN jobs_attempt attempt ON attempt.id = lease.attempt_id
        WHERE lease.identity_id = identity.id AND (ended_at IS NULL OR ended_at > since)
    ) leases
"""
_ATTEMPTS = """
    SELECT extract(epoch FROM finished_at - started_at)::float, timings_ms::json, traffic::json, error_kind
    FROM jobs_attempt
    WHERE counts_for_id = %s AND route_id = %s AND started_at > statement_timestamp() - interval '2 hours'
      AND finished_at > statement_timestamp() - interval '10 minutes' AND traffic <> '{}'
    ORDER BY started_at DESC LIMIT %s
"""


def get_diagnosis(workload_class: WorkloadClass, fleet: FleetSnapshot | None = None) -> Diagnosis:
    fleet = fleet or FleetSnapshot(clock.now())
    class_routes = [
        class_route for class_route in fleet.class_routes if class_route.workload_class_id == workload_class.pk
    ]
    return bottlenecks.diagnose(
        workload_class.name,
        [evidence for class_route in class_routes if (evidence := _collect_evidence(fleet, class_route))],
    )


def _get_waits(class_route: ClassRoute) -> dict[WaitCause | None, float]:
    waits: dict[WaitCause | None, float] = {None: 0}
    scope = {
        "class": class_route.workload_class_id,
        "region": class_route.region_id,
        "oldest": MAX_QUEUED_JOBS,
        "lately_s": _IDENTITY_WINDOW_S,
    }
    for identity, total_s, held_share in raw_sql.fetch_all(_WAITS, scope):
        own_s = total_s * min(1, held_share)
        waits[None] += total_s - own_s
        waits[WaitCause(Bottleneck.IDENTITY, identity or "")] = own_s
    return {reason: seconds for reason, seconds in waits.items() if seconds > 0}


def _collect_evidence(fleet: FleetSnapshot, class_route: ClassRoute) -> BacklogEvidence | None:
    if not (waits := _get_waits(class_route)):
        return None
    workload_class, in_force = class_route.workload_class, fleet.get_limits(class_route.region_id)
    hosts = [
        host
        for host in fleet.get_hosts_for(workload_class)
        if host.region_id == class_route.region_id and fleet.is_reporting(host)
    ]
    hosts = [host for host in hosts if host.state != HostState.STOPPING and fleet.has_release(host, workload_class)]
    available = [
        host
        for host in hosts
        if fleet.is_available(host) and in_force.get_current_limit(host, workload_class.pk).per_host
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
        slot_time=_get_mean_slot_time(class_route),
        cpu_busy=statistics.fmean(busy) if busy else None,
    )


def _find_blocker(
    fleet: FleetSnapshot, class_route: ClassRoute, hosts: Sequence[Host], available: Sequence[Host]
) -> WaitCause | None:
    in_force, class_id = fleet.get_limits(class_route.region_id), class_route.workload_class_id
    if class_route.workload_class.mode == Mode.PAUSED:
        return WaitCause(Bottleneck.PAUSE, "the class's pause")
    if available:
        return None
    serving = [host for host in hosts if host.mode == Mode.SERVING]
    if hosts and not serving:
        return WaitCause(Bottleneck.PAUSE, "the hosts' pause or drain")
    for host in serving:
        if reserved := in_force.reservations.get(host.pk):
            return WaitCause(Bottleneck.PAUSE, reserved.purpose)
        if (
            host.shortage == Shortage.MEMORY
            or host.memory_share < in_force.get_configured_limit(host, class_id).emergency_memory
        ):
            return WaitCause(Bottleneck.MEMORY)
        if host.shortage == Shortage.PROCESSES:
            return WaitCause(Bottleneck.PROCESSES)
        if host.state not in OPERATIONAL_STATES or (host.note and in_force.get_stopping_incident(host.pk)):
            return WaitCause(Bottleneck.LAUNCH)
        if incident := in_force.get_stopping_incident(host.pk):
            return WaitCause(Bottleneck.INCIDENT, str(incident))
    return WaitCause(Bottleneck.HOSTS)


def _find_ceiling(
    fleet: FleetSnapshot, class_route: ClassRoute, available: Sequence[Host], taken: int
) -> WaitCause | None:
    workload_class, route = class_route.workload_class, class_route.route
    in_force = fleet.get_limits(class_route.region_id)
    class_id, running = workload_class.pk, fleet.count_running("class_id")[workload_class.pk]
    allowed = [in_force.get_current_limit(host, class_id) for host in available]
    room = sum(allowance.per_host for allowance in allowed)
    # A ceiling is briefly not reached between one job's end and the next one's start, but is still the bottleneck.
    if ceilings.is_route_at_ceiling(route) or (route.max_jobs is not None and route.max_jobs < room and taken < room):
        return WaitCause(Bottleneck.ROUTE, route.name)
    reduced = [in_force.get_host_incident(host.pk, Level.REDUCED) for host in available]
    if incident := in_force.get_class_incident(class_id, Level.REDUCED) or (all(reduced) and reduced[0]):
        return WaitCause(Bottleneck.INCIDENT, str(incident))
    if (ceiling := allowed[0].ceiling) and ceiling < room and running >= ceiling - 1:
        return WaitCause(Bottleneck.SITE)  # a measurement showed that more concurrency gains nothing
    # Below twice its emergency threshold, a host spaces out its starts.
    is_tight = [
        (host.pk, class_id) in in_force.breaches or host.memory_share < 2 * host.emergency_memory for host in available
    ]
    has_free_slots = taken < sum(in_force.get_configured_limit(host, class_id).per_host for host in available)
    if all(is_tight) and has_free_slots:
        return WaitCause(Bottleneck.MEMORY)
    if has_free_slots and all(host.pids and host.pids.headroom < 2 for host in available):
        return WaitCause(Bottleneck.PROCESSES)
    pool, hosts = workload_class.pool, {host.pk for host in available}
    groups = [
        group for group in fleet.groups if group.host_id in hosts and group.pool == pool and not group.reservation_id
    ]
    is_launching = any(group.state in (GroupState.PENDING, GroupState.STARTING) for group in groups)
    places = sum(group.limit for group in groups if group.state == GroupState.ACTIVE) + (0 if pool else running)
    if taken < room and (not places or (is_launching and places <= running)):
        return WaitCause(Bottleneck.LAUNCH)
    return None


def _get_slot_time(held_s: float, timings: dict, traffic: dict, error_kind: str, *, has_proxy: bool) -> SlotTime:
    connecting_s = traffic["connect_ms"] / max(1, traffic["connected"]) / 1000 if has_proxy else 0
    outside_s, unanswered_s = traffic["waited_ms"] / 1000, 0
    # The gate records a wait only when it ends, so it has no figure for a site or proxy that never responded.
    if error_kind in (ErrorKind.TIMEOUT, ErrorKind.NETWORK) and not timings.get("work"):
        loading_s = timings.get("navigation", 0) / 1000
        if has_proxy and not traffic["connected"]:
            connecting_s = outside_s = loading_s
        unanswered_s = max(0, loading_s - outside_s)
    opening_s, closing_s = (timings.get(phase, 0) / 1000 for phase in ("context", "close"))
    return SlotTime(held_s, opening_s, connecting_s, outside_s, closing_s, unanswered_s)


def _get_mean_slot_time(class_route: ClassRoute) -> SlotTime | None:
    rows = raw_sql.fetch_all(_ATTEMPTS, [class_route.workload_class_id, class_route.route_id, _RECENT_ATTEMPTS])
    attempts = [_get_slot_time(*row, has_proxy=bool(class_route.route.proxy_address)) for row in rows]
    return SlotTime(*map(statistics.fmean, zip(*attempts, strict=True))) if attempts else None

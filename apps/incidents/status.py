"""The fleet's overall health, with the status of each class and host."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from django.db.models.functions import Now

from apps.core.db import clock
from apps.core.rendering.formats import pluralize
from apps.core.states import Colour, Mode, State
from apps.core.storage import health as storage_health
from apps.fleet import readiness
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Host, HostState, Level, LimitBasis
from apps.incidents import periods
from apps.incidents.alerts import services as alert_services
from apps.incidents.diagnosis.bottlenecks import Diagnosis
from apps.incidents.diagnosis.selectors import get_diagnosis
from apps.incidents.metrics import history
from apps.incidents.metrics.aggregates import Aggregate
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Alert, Incident, Reading, Scope, Watch
from apps.incidents.response.selectors import get_open_incidents
from apps.policies.models import WorkloadClass

MIN_DIAGNOSIS_AGE_S = 1
"""A younger queue is normal, and is not diagnosed."""


class Health(State):
    HEALTHY = "healthy", Colour.SUCCESS, "Healthy"
    UNKNOWN = "unknown", Colour.NEUTRAL, "Unknown"
    DEGRADED = "degraded", Colour.WARNING, "Needs attention"
    DOWN = "down", Colour.DANGER, "No job can run"


@dataclass(frozen=True)
class ClassStatus:
    workload_class: WorkloadClass
    running: int
    limit: int
    """The jobs that the available hosts would run at once now."""
    normal_limit: int
    """The same, without any pressure, pause or incident."""
    basis: LimitBasis
    """The weakest basis among its hosts."""
    restraint: Level | None
    queued: int
    scheduled: int
    queue_age_s: float
    jobs_per_s: float
    p95_s: float | None
    """From entering the queue to success."""
    failed: int
    refused: int
    why: Diagnosis
    readings: list[Reading]
    """The source of the rates, `failed` and `refused`. A class has no readings for the time when it was idle."""


@dataclass(frozen=True)
class HostStatus:
    host: Host
    is_reporting: bool
    is_available: bool
    running: int
    groups: int
    restraint: Level | None


@dataclass(frozen=True)
class FailingSubscription:
    """A subscription whose deliveries are lost or stuck, as `apps.notifications.subscription_health` reports it."""

    id: int
    name: str
    reason: str
    summary: str
    advice: str
    since: datetime | None


@dataclass(frozen=True)
class FleetStatus:
    health: Health
    summary: str
    window_s: float
    classes: list[ClassStatus]
    hosts: list[HostStatus]
    alerts: list[Alert]
    incidents: list[Incident]
    failing_subscriptions: Sequence[FailingSubscription]


_STRICTEST_FIRST = list(reversed(Level))
_WEAKEST_FIRST = [LimitBasis.PROVISIONAL, LimitBasis.STALE, LimitBasis.APPROVED]


def get_status(failing_subscriptions: Sequence[FailingSubscription] = ()) -> FleetStatus:
    """Return the fleet's status. What users see comes from `apps.configuration.fleet_status`, which calls this."""
    fleet = FleetSnapshot(clock.now())
    window = periods.to_timedelta(periods.TREND)
    series = history.get_series_since(fleet.at - window, Scope.CLASS)
    shown = [host for host in fleet.hosts if host.mode != Mode.RETIRED or fleet.is_reporting(host)]
    running = fleet.count_running("host_id")
    hosts = [_get_host_status(fleet, host, running[host.pk]) for host in shown]
    classes = [_get_class_status(fleet, row, series.get((Scope.CLASS, row.name), [])) for row in fleet.classes]
    alerts, incidents = list(alert_services.get_open_alerts()), list(get_open_incidents())
    health, summary = _get_health(classes, hosts, len(alerts), len(incidents), len(failing_subscriptions))
    window_s = window.total_seconds()
    return FleetStatus(health, summary, window_s, classes, hosts, alerts, incidents, failing_subscriptions)


def _get_host_status(fleet: FleetSnapshot, host: Host, running: int) -> HostStatus:
    limits = fleet.get_limits(host.region_id)
    restraint = next((level for level in _STRICTEST_FIRST if limits.get_host_incident(host.pk, level)), None)
    groups = sum(group.host_id == host.pk for group in fleet.groups)
    return HostStatus(host, fleet.is_reporting(host), fleet.is_available(host), running, groups, restraint)


def _sum_limits(limits: Sequence[EffectiveLimit]) -> int:
    """Return how many jobs hosts with these limits can run at once, under the class's ceiling."""
    return min([sum(limit.per_host for limit in limits), *(limit.ceiling for limit in limits if limit.ceiling)])


def _get_class_status(fleet: FleetSnapshot, workload_class: WorkloadClass, readings: list[Reading]) -> ClassStatus:
    class_id, queue, figures = workload_class.pk, fleet.queues[workload_class.pk], Aggregate.from_readings(readings)
    hosts = list(filter(fleet.is_live, fleet.get_hosts_for(workload_class)))
    normal = [fleet.get_configured_limit(host, workload_class) for host in hosts]
    current = [fleet.get_current_limit(host, workload_class) for host in hosts if fleet.is_available(host)]
    bases = {limit.basis for limit in normal}
    in_force = fleet.get_limits(fleet.get_class_routes(workload_class)[0].region_id)
    # Work that has just begun is not averaged over the idle minutes before it.
    worked_s = (readings[-1].at - readings[0].at).total_seconds() + readings[0].span_s if readings else 0
    idle_s = max(0, (fleet.at - readings[-1].at).total_seconds() - periods.to_seconds(1)) if readings else 1
    return ClassStatus(
        workload_class,
        running=fleet.count_running("class_id")[class_id],
        limit=0 if workload_class.mode == Mode.PAUSED else _sum_limits(current),
        normal_limit=_sum_limits(normal),
        basis=next((basis for basis in _WEAKEST_FIRST if basis in bases), LimitBasis.PROVISIONAL),
        restraint=next((level for level in _STRICTEST_FIRST if in_force.get_class_incident(class_id, level)), None),
        queued=queue.due,
        scheduled=queue.queued - queue.due,
        queue_age_s=queue.age_s,
        jobs_per_s=figures.counts["completed:succeeded"] / (worked_s + idle_s),
        p95_s=figures.get_percentile_s("total", 0.95),
        failed=figures.counts["completed:failed"] + figures.counts["completed:expired"],
        refused=sum(times for name, times in figures.counts.items() if name.startswith("refused:")),
        why=get_diagnosis(workload_class, fleet) if queue.due and queue.age_s >= MIN_DIAGNOSIS_AGE_S else Diagnosis(),
        readings=readings,
    )


def _get_health(
    classes: list[ClassStatus], hosts: list[HostStatus], alert_count: int, incident_count: int, failing_count: int
) -> tuple[Health, str]:
    if obstacle := readiness.get_fleet_problem():
        return Health.DOWN, obstacle
    open_counts = {"incident": incident_count, "alert": alert_count}
    concerns = [f"{pluralize(count, noun)} open" for noun, count in open_counts.items() if count]
    if short := [status for status in hosts if status.is_reporting and status.host.shortage]:
        concerns.append(f"{pluralize(len(short), 'host')} short of {short[0].host.shortage}")
    if silent := [status for status in hosts if not status.is_reporting and status.host.state != HostState.STOPPED]:
        concerns.append(f"{pluralize(len(silent), 'host')} not heard from")
    if stuck := [status.workload_class.name for status in classes if status.queued and not status.limit]:
        concerns.append(f"jobs of {', '.join(stuck[:3])} cannot start")
    if failing_count:
        concerns.append(f"{pluralize(failing_count, 'subscription')} failing")
    concerns += storage_health.get_problems()
    if concerns:
        text = "; ".join(concerns)
        return Health.DEGRADED, f"{text[0].upper()}{text[1:]}."
    if not Watch.objects.filter(read_at__gt=Now() - periods.to_timedelta(periods.SUMMARY)).exists():
        return Health.UNKNOWN, "Signals are not being read, so no alert could be raised. The logs say why."
    available = sum(status.is_available for status in hosts)
    return Health.HEALTHY, f"{pluralize(available, 'host')} available, with no alert and no incident."

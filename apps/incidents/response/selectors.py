"""Query an incident's circumstances: the classes that it affects, the changes before it, and its figures."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from django.db.models import Q, QuerySet

from apps.capacity.loadtest.step_statistics import percentile
from apps.capacity.measurement.services import get_recommending_measurements
from apps.core.models import Event
from apps.fleet.models import Host, Level, Restraint
from apps.incidents import periods
from apps.incidents.metrics import history
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Incident, Scope
from apps.jobs.models import Attempt
from apps.policies.models import Release, WorkloadClass

MAX_COMPARED_ATTEMPTS = 50
_COST_FIELDS = ("representative", "isolation", "routes", "profile", "function", "login")
_CLASS_CHANGE_EVENTS = ("class.release_promoted", "class.release_rolled_back", "class.limit_approved")


def get_open_incidents() -> QuerySet[Incident]:
    return Incident.objects.filter(closed_at=None).select_related("host__region", "workload_class").order_by("pk")


def get_restraint(incident: Incident) -> Level | None:
    level = Restraint.objects.filter(pk=incident.pk).values_list("level", flat=True).first()
    return Level(level) if level else None


def get_affected_classes(fleet: FleetSnapshot, host: Host) -> list[WorkloadClass]:
    """Return the classes that ran on the host in its last minutes, or else its last hour, or else one that could."""
    classes = fleet.get_classes_on(host)
    for readings in (periods.TREND + periods.SUSTAINED, periods.RECENT):
        since = min(fleet.at, host.heartbeat_at) - periods.to_timedelta(readings)
        groups = host.groups.filter(Q(closed_at=None) | Q(closed_at__gt=since))
        attempts = Attempt.objects.filter(Q(finished_at=None) | Q(finished_at__gt=since), group__in=groups)
        ran = set(attempts.order_by().values_list("counts_for", flat=True).distinct())
        if affected := [workload_class for workload_class in classes if workload_class.pk in ran]:
            return affected
    return sorted(classes, key=lambda workload_class: workload_class.pk)[:1]


def get_policy_subjects(fleet: FleetSnapshot, workload_class: WorkloadClass) -> dict[str, list[str]]:
    """Return the names of the class and of the policy objects that it uses, keyed by their events' prefix."""
    return {
        "class": [workload_class.name],
        "route": [class_route.route.name for class_route in fleet.get_class_routes(workload_class)],
        "profile": [workload_class.profile.name],
        "isolation_policy": [workload_class.isolation.name],
    }


def get_events_about(subjects: Mapping[str, Sequence[object]]) -> QuerySet[Event]:
    matches = Q(pk=None)
    for kind, names in subjects.items():
        matches |= Q(kind__startswith=f"{kind}.", subject__in=[str(name) for name in names])
    return Event.objects.filter(matches)


def is_cost_change(event: Event) -> bool:
    """Return true if the event may have changed a job's cost, which puts an earlier limit in doubt."""
    if event.kind == "class.changed":
        return any(path.partition(".")[0] in _COST_FIELDS for path in event.data["changes"])
    if event.kind == "route.changed":  # allowing a new destination does not count
        return any(path.startswith(("proxy", "max_")) for path in event.data["changes"])
    return event.kind in (*_CLASS_CHANGE_EVENTS, "profile.changed", "isolation_policy.changed", "host.os_image_changed")


def was_recently_changed(fleet: FleetSnapshot, workload_class: WorkloadClass, host: Host | None) -> bool:
    hosts = [host] if host else fleet.get_hosts_for(workload_class)
    subjects = get_policy_subjects(fleet, workload_class) | {"host": [host.name for host in hosts]}
    events = get_events_about(subjects).filter(at__gt=fleet.at - periods.to_timedelta(periods.RECENT))
    return any(map(is_cost_change, events))


def get_current_figures(fleet: FleetSnapshot, incident: Incident, classes: Sequence[WorkloadClass]) -> dict[str, Any]:
    """Return the figures that are logged with each of the incident's transitions."""
    running, queues = fleet.count_running("class_id"), [fleet.queues[workload_class.pk] for workload_class in classes]
    figures: dict[str, Any] = {
        "running": sum(running[workload_class.pk] for workload_class in classes),
        "queued": sum(queue.due for queue in queues),
        "queue_age_s": round(max((queue.age_s for queue in queues), default=0), 1),
    }
    if (host := incident.host) and fleet.is_reporting(host):
        figures |= {"memory_share": round(host.memory_share, 3), "threshold": fleet.get_memory_threshold(host)}
        if host.cpu_busy is not None:
            figures["cpu_busy"] = round(host.cpu_busy, 2)
    return figures


def get_environment(fleet: FleetSnapshot, host: Host | None, classes: Sequence[WorkloadClass]) -> dict[str, Any]:
    """Return the releases, OS images, host shapes, groups and policy objects in use when an incident opens."""
    hosts = {host} if host else {host for workload_class in classes for host in fleet.get_hosts_for(workload_class)}
    groups = [group for group in fleet.groups if any(group.host_id == host.pk for host in hosts)]
    regional_limits = [fleet.get_limits(host.region_id) for host in hosts]
    active = {limits.get_active_release_id(row.pk) for limits in regional_limits for row in classes}
    releases = Release.objects.filter(pk__in=active | {group.release_id for group in groups})
    subjects: dict[str, set[str]] = {"host": {host.name for host in hosts}}
    for workload_class in classes:
        for kind, names in get_policy_subjects(fleet, workload_class).items():
            subjects.setdefault(kind, set()).update(names)
    return {
        "releases": sorted(row.name if row.name == row.version else f"{row.name} ({row.version})" for row in releases),
        "images": sorted({host.os_image for host in hosts if host.os_image}),
        "shapes": sorted({host.shape for host in hosts}),
        "groups": [group.pk for group in groups],
        "subjects": {kind: sorted(names) for kind, names in subjects.items()},
    }


def get_baseline_figures(fleet: FleetSnapshot, workload_class: WorkloadClass, host: Host | None) -> dict[str, Any]:
    """Return the class's figures from before the problem could have begun, if it ran then."""
    start = fleet.at - periods.to_timedelta(24 * periods.RECENT)
    end = fleet.at - periods.to_timedelta(periods.TREND + periods.SUSTAINED + periods.SUMMARY)
    attempts = get_live_attempts(workload_class, host, start, end)
    if not attempts and host and host.short_since:
        attempts = get_live_attempts(workload_class, host, start, host.short_since)
    measurement_id = get_recommending_measurements(workload_class).values_list("pk", flat=True).first()
    return {"jobs": get_attempt_figures(attempts), "measurement": measurement_id}


def get_chart_series(fleet: FleetSnapshot, incident: Incident) -> dict[str, list[dict[str, float]]]:
    """Return chart points keyed by `host NAME` and `class NAME`. A closed incident has its own stored copy."""
    if incident.history:
        return dict(incident.history)
    start = incident.opened_at - periods.to_timedelta(2 * (periods.TREND + periods.SUSTAINED))
    subjects = [(Scope.HOST, incident.host.name)] if incident.host else []
    subjects += [(Scope.CLASS, name) for name in incident.class_names]
    return {
        f"{scope} {name}": list(map(history.to_chart_point, history.get_readings_between(scope, name, start, fleet.at)))
        for scope, name in subjects
    }


def get_live_attempts(
    workload_class: WorkloadClass, host: Host | None, start: datetime, end: datetime
) -> list[Attempt]:
    """Return the class's latest attempts that began and ended within the interval, the oldest first."""
    attempts = Attempt.objects.filter(counts_for=workload_class, started_at__gt=start, finished_at__lte=end)
    attempts = attempts.filter(host=host) if host else attempts
    return list(attempts.select_related("lease").order_by("-started_at")[:MAX_COMPARED_ATTEMPTS])[::-1]


def get_attempt_figures(attempts: Sequence[Attempt]) -> dict[str, float]:
    """Summarise attempts in the same way before and after an incident, so that the two can be compared."""
    durations = [(row.finished_at - row.started_at).total_seconds() for row in attempts if row.finished_at]
    if not durations:
        return {}
    closing = [attempt.timings_ms.get("close", 0) / 1000 for attempt in attempts]
    return {
        "attempts": len(attempts),
        "succeeded": sum(not attempt.error_kind for attempt in attempts),
        "p50_s": round(percentile(durations, 0.5), 3),
        "p95_s": round(percentile(durations, 0.95), 3),
        "close_p95_s": round(percentile(closing, 0.95), 3),
    }

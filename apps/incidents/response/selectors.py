"""Query an incident's circumstances: the classes that it affects, the changes before it, and its figures."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from django.db.models import Q, QuerySet

from apps.capacity.loadtest.step_statistics import percentile
from apps.core.models import Event
from apps.fleet.models import Host
from apps.incidents import periods
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Incident
from apps.jobs.models import Attempt
from apps.policies.models import Release, WorkloadClass

MAX_COMPARED_ATTEMPTS = 50
_COST_FIELDS = ("representative", "isolation", "routes", "profile", "function", "login")
_CLASS_CHANGE_EVENTS = ("class.release_promoted", "class.release_rolled_back", "class.limit_approved")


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
        "route": [
            class_route.route.name for class_route in fleet.class_routes if class_route.workload_class == workload_class
        ],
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
    return any(
        map(is_cost_change, get_events_about(subjects).filter(at__gt=fleet.at - periods.to_timedelta(periods.RECENT)))
    )


def get_current_figures(fleet: FleetSnapshot, incident: Incident, classes: Sequence[WorkloadClass]) -> dict[str, Any]:
    """Return the figures that are logged with each of the incident's transitions."""
    running, queues = fleet.count_running("class_id"), [fleet.queues[workload_class.pk] for workload_class in classes]
    figures: dict[str, Any] = {
        "running": sum(running[workload_class.pk] for workload_class in classes),
        "queued": sum(queue.due for queue in queues),
        "queue_age_s": round(max((queue.age_s for queue in queues), default=0), 1),
    }
    if incident.host and fleet.is_reporting(incident.host):
        figures |= {
            "memory_share": round(incident.host.memory_share, 3),
            "threshold": fleet.get_memory_threshold(incident.host),
        }
        if incident.host.cpu_busy is not None:
            figures["cpu_busy"] = round(incident.host.cpu_busy, 2)
    return figures


def get_environment(fleet: FleetSnapshot, host: Host | None, classes: Sequence[WorkloadClass]) -> dict[str, Any]:
    """Return the releases, OS images, host shapes, groups and policy objects in use when an incident opens."""
    hosts = (
        [host]
        if host
        else list(dict.fromkeys(host for workload_class in classes for host in fleet.get_hosts_for(workload_class)))
    )
    groups = [group for group in fleet.groups if any(group.host_id == host.pk for host in hosts)]
    active = {
        fleet.get_limits(host.region_id).get_active_release_id(workload_class.pk)
        for host in hosts
        for workload_class in classes
    }
    releases = Release.objects.filter(pk__in=active | {group.release_id for group in groups})
    subjects: dict[str, set[str]] = {"host": {host.name for host in hosts}}
    for workload_class in classes:
        for kind, names in get_policy_subjects(fleet, workload_class).items():
            subjects.setdefault(kind, set()).update(names)
    return {
        "releases": sorted(
            release.name if release.name == release.version else f"{release.name} ({release.version})"
            for release in releases
        ),
        "images": sorted({host.os_image for host in hosts if host.os_image}),
        "shapes": sorted({host.shape for host in hosts}),
        "groups": [group.pk for group in groups],
        "subjects": {kind: sorted(names) for kind, names in subjects.items()},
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
    durations = [
        (attempt.finished_at - attempt.started_at).total_seconds() for attempt in attempts if attempt.finished_at
    ]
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

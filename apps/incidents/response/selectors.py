"""What surrounds an incident: the classes that it affects, the changes before it, and the figures of the moment."""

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
    """Those that ran there in its last minutes, or else in its last hour; failing that, one that could."""
    classes = fleet.get_classes_on(host)
    for readings in (periods.TREND + periods.SUSTAINED, periods.RECENT):
        since = min(fleet.at, host.heartbeat_at) - periods.to_timedelta(readings)
        groups = host.groups.filter(Q(closed_at=None) | Q(closed_at__gt=since))
        attempts = Attempt.objects.filter(Q(finished_at=None) | Q(finished_at__gt=since), group__in=groups)
        ran = set(attempts.order_by().values_list("counts_for", flat=True).distinct())
        if found := [it for it in classes if it.pk in ran]:
            return found
    return sorted(classes, key=lambda it: it.pk)[:1]


def get_policy_subjects(fleet: FleetSnapshot, workload_class: WorkloadClass) -> dict[str, list[str]]:
    """By the type of their events, the names of what the class rests on."""
    return {
        "class": [workload_class.name],
        "route": [it.route.name for it in fleet.class_routes if it.workload_class == workload_class],
        "profile": [workload_class.profile.name],
        "isolation_policy": [workload_class.isolation.name],
    }


def get_events_about(subjects: Mapping[str, Sequence[object]]) -> QuerySet[Event]:
    matches = Q(pk=None)
    for kind, names in subjects.items():
        matches |= Q(kind__startswith=f"{kind}.", subject__in=[str(it) for it in names])
    return Event.objects.filter(matches)


def is_cost_change(event: Event) -> bool:
    """It may have changed what a job costs, so that a limit from before it is in doubt."""
    if event.kind == "class.changed":
        return any(path.partition(".")[0] in _COST_FIELDS for path in event.data["changes"])
    if event.kind == "route.changed":  # opening a destination is not one
        return any(path.startswith(("proxy", "max_")) for path in event.data["changes"])
    return event.kind in (*_CLASS_CHANGE_EVENTS, "profile.changed", "isolation_policy.changed", "host.os_image_changed")


def was_recently_changed(fleet: FleetSnapshot, workload_class: WorkloadClass, host: Host | None) -> bool:
    hosts = [host] if host else fleet.get_hosts_for(workload_class)
    subjects = get_policy_subjects(fleet, workload_class) | {"host": [it.name for it in hosts]}
    return any(
        map(is_cost_change, get_events_about(subjects).filter(at__gt=fleet.at - periods.to_timedelta(periods.RECENT)))
    )


def get_current_figures(fleet: FleetSnapshot, incident: Incident, classes: Sequence[WorkloadClass]) -> dict[str, Any]:
    """Goes into the event of each step."""
    running, queues = fleet.count_running("class_id"), [fleet.queues[it.pk] for it in classes]
    figures: dict[str, Any] = {
        "running": sum(running[it.pk] for it in classes),
        "queued": sum(it.due for it in queues),
        "queue_age_s": round(max((it.age_s for it in queues), default=0), 1),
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
    """What was running when it opened."""
    hosts = [host] if host else list(dict.fromkeys(it for own in classes for it in fleet.get_hosts_for(own)))
    groups = [it for it in fleet.groups if any(it.host_id == own.pk for own in hosts)]
    active = {fleet.get_limits(it.region_id).get_active_release_id(own.pk) for it in hosts for own in classes}
    releases = Release.objects.filter(pk__in=active | {it.release_id for it in groups})
    subjects: dict[str, set[str]] = {"host": {it.name for it in hosts}}
    for workload_class in classes:
        for kind, names in get_policy_subjects(fleet, workload_class).items():
            subjects.setdefault(kind, set()).update(names)
    return {
        "releases": sorted(it.name if it.name == it.version else f"{it.name} ({it.version})" for it in releases),
        "images": sorted({it.os_image for it in hosts if it.os_image}),
        "shapes": sorted({it.shape for it in hosts}),
        "groups": [it.pk for it in groups],
        "subjects": {kind: sorted(names) for kind, names in subjects.items()},
    }


def get_live_attempts(
    workload_class: WorkloadClass, host: Host | None, start: datetime, end: datetime
) -> list[Attempt]:
    """The class's last that began and ended in that time, the oldest first."""
    attempts = Attempt.objects.filter(counts_for=workload_class, started_at__gt=start, finished_at__lte=end)
    attempts = attempts.filter(host=host) if host else attempts
    return list(attempts.select_related("lease").order_by("-started_at")[:MAX_COMPARED_ATTEMPTS])[::-1]


def get_attempt_figures(attempts: Sequence[Attempt]) -> dict[str, float]:
    """The same figures before and after, so that they can be compared."""
    held = [(it.finished_at - it.started_at).total_seconds() for it in attempts if it.finished_at]
    if not held:
        return {}
    closing = [it.timings_ms.get("close", 0) / 1000 for it in attempts]
    return {
        "attempts": len(attempts),
        "succeeded": sum(not it.error_kind for it in attempts),
        "p50_s": round(percentile(held, 0.5), 3),
        "p95_s": round(percentile(held, 0.95), 3),
        "close_p95_s": round(percentile(closing, 0.95), 3),
    }

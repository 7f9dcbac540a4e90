"""Open an incident, change its state and close it. Callers hold the monitor's lock."""

from collections.abc import Sequence
from typing import Any

from django.contrib.auth.models import User

from apps.capacity.measurement import services as measurement_services
from apps.core.events import event_log
from apps.core.states import Mode
from apps.fleet.models import OPERATIONAL_STATES, Host, Level, Restraint
from apps.incidents import periods
from apps.incidents.metrics import history
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import INCIDENT, Cause, Incident, IncidentState, Scope
from apps.incidents.response import recovery, rules, selectors
from apps.policies.models import WorkloadClass


def describe_next_step(incident: Incident) -> str:
    """Return what a person should do next."""
    number = incident.pk
    match incident.state:
        case IncidentState.CONTAINING if incident.cause == Cause.DECLARED:
            return f"When the trouble is over, begin the recovery: `loadline incident review {number} --reason WHY`."
        case IncidentState.CONTAINING if incident.cause == Cause.SILENCE:
            return f"Start the host again, or if it is gone for good: `loadline retire --host {incident.host}`."
        case IncidentState.CONTAINING if incident.host:
            return (
                "Remove the cause, and recovery begins by itself. "
                f"If the host cannot be mended: `loadline retire --host {incident.host}`."
            )
        case IncidentState.CONTAINING:
            return f"Remove the cause, and recovery begins by itself. `loadline incident show {number}` has the story."
        case IncidentState.HELD:
            return f"Find the cause, then let it try again: `loadline incident review {number} --reason WHY`."
        case IncidentState.RECOVERING:
            return f"`loadline incident show {number}` lists what the recovery has yet to show."
        case IncidentState.VERIFIED:
            return f"Authorise the normal limit: `loadline incident authorise {number}`."
    return ""


def get_event_data(incident: Incident) -> dict[str, Any]:
    """Return the fields that every event about the incident carries."""
    classes = sorted(workload_class.name for workload_class in incident.affected.all())
    return {
        "title": incident.title,
        "summary": incident.summary,
        "classes": classes,
        "next": describe_next_step(incident),
    }


def open_incident(
    fleet: FleetSnapshot, cause: Cause, scope: Host | WorkloadClass, summary: str, actor: User | None = None
) -> Incident:
    host = scope if isinstance(scope, Host) else None
    classes = selectors.get_affected_classes(fleet, scope) if isinstance(scope, Host) else [scope]
    where = {"cause": cause, "host": host, "workload_class": None if host else scope}
    recent = fleet.at - periods.to_timedelta(periods.RECENT)
    earlier = Incident.objects.filter(**where, closed_at__gt=recent).order_by("pk").last() if actor is None else None
    incident = Incident(**where, summary=summary, opened_by=actor, returns=earlier.returns + 1 if earlier else 0)
    incident.opened_at = incident.since = incident.present_at = incident.contained_at = fleet.at
    incident.changed = [
        workload_class.name for workload_class in classes if selectors.was_recently_changed(fleet, workload_class, host)
    ]
    figures = selectors.get_current_figures(fleet, incident, classes)
    incident.figures = (
        figures
        | selectors.get_environment(fleet, host, classes)
        | {"before": _get_baseline_figures(fleet, host, classes)}
    )
    incident.save()
    incident.affected.set(classes)
    event_log.record(
        "incident.opened", incident.pk, actor=actor, wake=False, figures=figures, **get_event_data(incident)
    )
    if earlier:
        transition(fleet, incident, IncidentState.HELD, f"It has returned since {str(earlier).lower()} closed.")
    return incident


def _get_baseline_figures(fleet: FleetSnapshot, host: Host | None, classes: Sequence[WorkloadClass]) -> dict[str, Any]:
    """Return each class's figures from before the problem could have begun, if the class ran then."""
    start, end = (
        fleet.at - periods.to_timedelta(readings)
        for readings in (24 * periods.RECENT, periods.TREND + periods.SUSTAINED + periods.SUMMARY)
    )
    figures = {}
    for workload_class in classes:
        attempts = selectors.get_live_attempts(workload_class, host, start, end)
        if not attempts and host and host.short_since:
            attempts = selectors.get_live_attempts(workload_class, host, start, host.short_since)
        measured = (
            measurement_services.get_recommending_measurements(workload_class).values_list("pk", flat=True).first()
        )
        figures[workload_class.name] = {"jobs": selectors.get_attempt_figures(attempts), "measurement": measured}
    return figures


def transition(
    fleet: FleetSnapshot, incident: Incident, to: IncidentState, why: str, actor: User | None = None, **fields: Any
) -> None:
    if to != IncidentState.VERIFIED:
        recovery.stop_rounds(fleet, incident)
    if to == IncidentState.RECOVERING:
        fields.setdefault("recovery_began_at", fleet.at)
    if to in (IncidentState.CONTAINING, IncidentState.HELD):
        fields["contained_at"] = fleet.at
    fields["since"] = fleet.at
    vars(incident).update(fields, state=to)
    figures = selectors.get_current_figures(fleet, incident, list(incident.affected.all()))
    INCIDENT.move(
        incident, to, fields=fields, actor=actor, wake=False, why=why, figures=figures, **get_event_data(incident)
    )


def update_fields(incident: Incident, **fields: Any) -> None:
    Incident.objects.filter(pk=incident.pk).update(**fields)
    vars(incident).update(fields)


def close(
    fleet: FleetSnapshot, incident: Incident, why: str, authorised_by: User | None, actor: User | None = None
) -> None:
    fields = {"closed_at": fleet.at, "authorised_by_id": authorised_by and authorised_by.pk}
    after = {
        workload_class.name: selectors.get_attempt_figures(
            selectors.get_live_attempts(workload_class, incident.host, incident.recovery_began_at, fleet.at)
        )
        for workload_class in (incident.affected.all() if recovery.is_under_way(incident) else [])
    }
    kept = {"history": get_chart_series(fleet, incident), "figures": incident.figures | {"after": after}}
    transition(fleet, incident, IncidentState.CLOSED, why, actor, **kept, **fields)
    sync_restraint(fleet, incident)


def get_chart_series(fleet: FleetSnapshot, incident: Incident) -> dict[str, list[dict[str, float]]]:
    """Return chart points keyed by `host NAME` and `class NAME`. A closed incident has its own stored copy."""
    if incident.history:
        return dict(incident.history)
    start = incident.opened_at - periods.to_timedelta(2 * (periods.TREND + periods.SUSTAINED))
    subjects = [(Scope.HOST, incident.host.name)] if incident.host else []
    subjects += [(Scope.CLASS, workload_class.name) for workload_class in incident.affected.order_by("name")]
    return {
        f"{scope} {name}": [
            history.to_chart_point(reading) for reading in history.get_readings_between(scope, name, start, fleet.at)
        ]
        for scope, name in subjects
    }


def is_last_host(fleet: FleetSnapshot, host: Host) -> bool:
    """Return true if some class has no other host in rotation.

    Restraints are read again here. Otherwise two hosts could be taken out in the same cycle, each relying on the other.
    """
    stopped = set(Restraint.objects.filter(level__in=[Level.STOPPED, Level.OUT]).values_list("host", flat=True))
    others = [
        other
        for other in fleet.hosts
        if other != host
        and other.region_id == host.region_id
        and other.pk not in stopped
        and other.mode == Mode.SERVING
    ]
    limits = fleet.get_limits(host.region_id)
    others = [
        other
        for other in others
        if fleet.is_reporting(other) and other.state in OPERATIONAL_STATES and other.pk not in limits.reservations
    ]
    return not all(
        any(
            workload_class in fleet.get_classes_on(other)
            and fleet.has_release(other, workload_class)
            and not other.note
            for other in others
        )
        for workload_class in fleet.get_classes_on(host)
    )


def sync_restraint(fleet: FleetSnapshot, incident: Incident) -> None:
    """Update the restraint on the incident's host or class to match its state. Idempotent."""
    host = incident.host
    level = rules.get_restraint_level(
        incident.cause,
        incident.state,
        is_host=host is not None,
        is_present=incident.present_at == fleet.at,
        is_last=host is not None and incident.state == IncidentState.HELD and is_last_host(fleet, host),
    )
    restraint = Restraint.objects.filter(pk=incident.pk)
    if level == restraint.values_list("level", flat=True).first():
        return
    restraint.delete()
    if level:
        Restraint.objects.create(pk=incident.pk, host=host, workload_class=incident.workload_class, level=level)
    kind = "host" if host else "class"
    event_log.record(
        f"{kind}.restrained" if level else f"{kind}.released",
        incident.scope,
        wake=True,
        incident=incident.pk,
        level=level,
    )

"""Open an incident, change its state and close it. Callers hold the monitor's lock."""

from typing import Any

from django.contrib.auth.models import User

from apps.core.events import event_log
from apps.core.states import Mode
from apps.fleet.models import Host, Level, Restraint
from apps.incidents import periods
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import INCIDENT, Cause, Incident, IncidentState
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
    next_step = describe_next_step(incident)
    return {"title": incident.title, "summary": incident.summary, "classes": incident.class_names, "next": next_step}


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
    incident.changed = [row.name for row in classes if selectors.was_recently_changed(fleet, row, host)]
    figures = selectors.get_current_figures(fleet, incident, classes)
    before = {row.name: selectors.get_baseline_figures(fleet, row, host) for row in classes}
    incident.figures = figures | selectors.get_environment(fleet, host, classes) | {"before": before}
    incident.save()
    incident.affected.set(classes)
    event_log.record("incident.opened", incident.pk, actor=actor, figures=figures, **get_event_data(incident))
    if earlier:
        transition(fleet, incident, IncidentState.HELD, f"It has returned since {str(earlier).lower()} closed.")
    return incident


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
    _assign(incident, **fields, state=to)
    figures = selectors.get_current_figures(fleet, incident, list(incident.affected.all()))
    INCIDENT.move(incident, to, fields=fields, actor=actor, why=why, figures=figures, **get_event_data(incident))


def update_fields(incident: Incident, **fields: Any) -> None:
    Incident.objects.filter(pk=incident.pk).update(**fields)
    _assign(incident, **fields)


def _assign(incident: Incident, **fields: Any) -> None:
    for name, value in fields.items():
        setattr(incident, name, value)


def close(
    fleet: FleetSnapshot, incident: Incident, why: str, authorised_by: User | None, actor: User | None = None
) -> None:
    after = {}
    for workload_class in incident.affected.all() if recovery.is_under_way(incident) else []:
        attempts = selectors.get_live_attempts(workload_class, incident.host, incident.recovery_began_at, fleet.at)
        after[workload_class.name] = selectors.get_attempt_figures(attempts)
    fields = {"closed_at": fleet.at, "authorised_by": authorised_by, "figures": incident.figures | {"after": after}}
    history = selectors.get_chart_series(fleet, incident)
    transition(fleet, incident, IncidentState.CLOSED, why, actor, history=history, **fields)
    sync_restraint(fleet, incident)


def is_last_host(fleet: FleetSnapshot, host: Host) -> bool:
    """Return true if some class has no other host in rotation.

    Restraints are read again here. Otherwise two hosts could be taken out in the same cycle, each relying on the other.
    """
    stopped = set(Restraint.objects.filter(level__in=[Level.STOPPED, Level.OUT]).values_list("host", flat=True))
    for workload_class in fleet.get_classes_on(host):
        others = [other for other in fleet.get_hosts_for(workload_class, host.region_id) if other != host]
        serving = [other for other in others if other.mode == Mode.SERVING and other.pk not in stopped]
        ready = [other for other in serving if fleet.is_live(other) and not fleet.is_reserved(other) and not other.note]
        if not any(fleet.has_release(other, workload_class) for other in ready):
            return True
    return False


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
    if level == selectors.get_restraint(incident):
        return
    Restraint.objects.filter(pk=incident.pk).delete()
    if level:
        Restraint.objects.create(pk=incident.pk, host=host, workload_class=incident.workload_class, level=level)
    kind = f"{'host' if host else 'class'}.{'restrained' if level else 'released'}"
    event_log.record(kind, incident.scope, wake=True, incident=incident.pk, level=level)

"""What users do with incidents: declare one, add a note, review it and authorise its closing."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.contrib.auth.models import User
from django.db import transaction

from apps.core.approval_requests import clean_comment
from apps.core.auth import accounts
from apps.core.db import clock
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Conflict, Invalid
from apps.core.events import event_log
from apps.core.states import Mode
from apps.fleet.models import Host
from apps.incidents import monitor
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Cause, Incident, IncidentState
from apps.incidents.permissions import can_authorise, can_note, can_review
from apps.incidents.response import automatic, recovery, selectors, transitions
from apps.jobs import controls
from apps.policies import permissions
from apps.policies.models import WorkloadClass


class RecoveryNotShown(Conflict):
    code = "recovery_not_shown"


def needs_review(incident: Incident) -> bool:
    if incident.state == IncidentState.RECOVERING:
        rounds = (recovery.get_rounds(incident, workload_class) for workload_class in incident.affected.all())
        return any(map(recovery.are_rounds_exhausted, rounds))
    is_declared = incident.state == IncidentState.CONTAINING and incident.cause == Cause.DECLARED
    return incident.state == IncidentState.HELD or is_declared


def is_waiting_for(user: User, incident: Incident) -> bool:
    if incident.state == IncidentState.VERIFIED:
        return can_authorise(user, incident)
    return needs_review(incident) and can_review(user, incident)


def get_recovery_checklist(incident: Incident) -> list[recovery.RecoveryCheck]:
    """Return the recovery's checks, or an empty list if no recovery is under way."""
    return recovery.build_checklist(FleetSnapshot(clock.now()), incident) if recovery.is_under_way(incident) else []


def _require_text(text: str, field: str, message: str) -> str:
    if not (text := clean_comment(text, field)):
        raise Invalid(message, field)
    return text


def get_scope_by_name(class_name: str | None, host_name: str | None) -> Host | WorkloadClass:
    if class_name is not None and host_name is None:
        return get_by_name(WorkloadClass.objects.all(), class_name, "class")
    if host_name is not None and class_name is None:
        return get_by_name(Host.objects.all(), host_name, "host")
    raise Invalid("Give exactly one of `class` and `host`.", "class")


def declare(actor: User, scope: Host | WorkloadClass, reason: str) -> Incident:
    """Open an incident manually. It stops admission for the host or class until someone reviews it."""
    who = "an operator" if isinstance(scope, Host) else "its owner, an operator"
    message = f"Only {who} or an admin opens one on {controls.describe(scope)}."
    permissions.require(controls.can_control(actor, scope), message)
    reason = _require_text(reason, "reason", "Say what is wrong.")
    with monitor.lock() as fleet:
        scope = type(scope).objects.get(pk=scope.pk)
        if scope.mode == Mode.RETIRED:
            raise Conflict(f"The host {scope} is retired.")
        for other in selectors.get_open_incidents().filter(cause=Cause.DECLARED):
            if other.scope == scope:
                raise Conflict(f"{other} is open on {controls.describe(scope)} already. Add a note to it.")
        incident = transitions.open_incident(fleet, Cause.DECLARED, scope, reason, actor)
        automatic.advance(fleet, incident)
    return incident


@transaction.atomic
def add_note(actor: User, incident: Incident, text: str) -> None:
    """Add a note to the timeline, even if the incident is closed."""
    permissions.require(can_note(actor, incident), "Notes are for operators, approvers and the owners of its classes.")
    text = _require_text(text, "text", "Must not be empty.")
    event_log.record("incident.noted", incident.pk, actor=actor, note=text, **transitions.get_event_data(incident))


@contextmanager
def _lock_open_incident(incident: Incident) -> Iterator[FleetSnapshot]:
    with monitor.lock() as fleet:
        incident.refresh_from_db()
        if incident.closed_at:
            raise Conflict(f"{incident} is closed.")
        yield fleet


def review(actor: User, incident: Incident, reason: str) -> None:
    """Let a held or declared incident begin its recovery, or give an exhausted recovery more rounds."""
    accounts.require_person(actor, "review an incident")
    message = f"{actor} may not review an incident of {controls.describe(incident.scope)}."
    permissions.require(can_review(actor, incident), message)
    reason = _require_text(reason, "reason", "Say what you found.")
    with _lock_open_incident(incident) as fleet:
        if not needs_review(incident):
            next_step = transitions.describe_next_step(incident)
            raise Conflict(f"{incident} is {incident.state}, and waits for no review. {next_step}")
        if incident.state == IncidentState.RECOVERING:
            recovery.stop_rounds(fleet, incident)
            transitions.update_fields(incident, recovery_began_at=fleet.at)
            event_log.record("recovery.retried", incident.pk, actor=actor, why=reason)
        else:
            to = IncidentState.CONTAINING if incident.state == IncidentState.HELD else IncidentState.RECOVERING
            transitions.transition(fleet, incident, to, reason, actor, present_at=fleet.at)
        automatic.advance(fleet, incident)


def authorise(actor: User, incident: Incident, comment: str = "") -> None:
    """Restore the normal limit and close the incident."""
    accounts.require_person(actor, "authorise the normal limit")
    message = "That is for an operator, or an approver of all of its classes."
    permissions.require(can_authorise(actor, incident), message)
    comment = clean_comment(comment, "comment")
    with _lock_open_incident(incident) as fleet:
        if not recovery.is_under_way(incident):
            next_step = transitions.describe_next_step(incident)
            raise RecoveryNotShown(f"{incident} is {incident.state}, and has not begun to recover. {next_step}")
        unmet = [check.detail for check in recovery.build_checklist(fleet, incident) if not check.is_met]
        if automatic.is_condition_present(fleet, incident):
            unmet.insert(0, "The condition is there now.")
        if unmet:
            raise RecoveryNotShown(f"{incident} has not shown its recovery. {' '.join(unmet)}")
        transitions.close(fleet, incident, f"{actor} authorised the normal limit. {comment}".strip(), actor, actor)

"""The automatic response: noticing, containing and recovering. Every step is bounded, and safe to repeat."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple
from uuid import UUID

from django import db
from django.conf import settings
from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet

from apps.core.auth import accounts
from apps.core.db.compiled import Compiled
from apps.core.events import event_log
from apps.core.states import Mode
from apps.fleet import groups
from apps.fleet.models import Group, GroupState, Host, Shortage
from apps.incidents import periods
from apps.incidents.alerts import rules as alert_rules
from apps.incidents.alerts import services as alert_services
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Alert, AlertKind, Cause, Incident, IncidentState, Reading, Scope
from apps.incidents.response import recovery, rules, transitions
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Job, JobState, Lease
from apps.jobspec.attempt import GRACE_S, MB
from apps.policies.models import QueuedInIncident, WorkloadClass

logger = logging.getLogger(__name__)

CANCEL_BATCH_SIZE = 500
_SHORTAGES = (Cause.MEMORY, Cause.DISK, Cause.PROCESSES)
_CAUSES_THAT_DRAIN_ALL = (*_SHORTAGES, Cause.CLEANUP, Cause.DECLARED)


class Symptom(NamedTuple):
    cause: Cause
    scope: Host | WorkloadClass
    summary: str
    alert: Alert | None = None


def get_open_incidents() -> QuerySet[Incident]:
    return Incident.objects.filter(closed_at=None).select_related("host__region", "workload_class").order_by("pk")


@contextmanager
def _isolate_errors() -> Iterator[None]:
    """A fault in one response must stop neither the others, nor the alerts by which anyone would hear of it."""
    try:
        with transaction.atomic():
            yield
    except (db.OperationalError, db.InterfaceError):
        raise
    except Exception:
        logger.exception("The response to an incident failed, and will be tried again.")


_OPEN = Compiled(get_open_incidents())
_LATER = Incident.objects.filter(host=OuterRef("host"), cause=OuterRef("cause"), pk__gt=OuterRef("pk"))
_UNPROVEN = Compiled(
    Incident.objects.filter(~Exists(_LATER), host__isnull=False, closed_at__isnull=False, authorised_by=None)
    .exclude(host__mode=Mode.RETIRED)
    .values_list("pk", "host", "cause")
)
"""Closed by retiring a host that has since been resumed."""


def respond(fleet: FleetSnapshot, alerts: Sequence[Alert]) -> None:
    """The caller holds the watch."""
    for trouble in _find_symptoms(fleet, alerts):
        with _isolate_errors():
            _handle_symptom(fleet, trouble)
    for incident in _OPEN():
        with _isolate_errors():
            advance(fleet, incident)


def _handle_symptom(fleet: FleetSnapshot, trouble: Symptom) -> None:
    incidents, alert = list(get_open_incidents()), trouble.alert
    incident = next((it for it in incidents if (it.cause, it.scope) == (trouble.cause, trouble.scope)), None)
    is_grave = not alert or _is_serious(fleet, alert)
    if incident and recovery.is_under_way(incident):
        if is_grave:
            _record_recurrence(fleet, incident, trouble)
        else:
            incident = None
    incident = incident or _find_explaining_incident(fleet, trouble, incidents)
    is_sustained = not alert or alert.seen_at - alert.raised_at >= periods.to_timedelta(periods.SUSTAINED)
    if not incident and is_sustained and is_grave:
        incident = transitions.open_incident(fleet, trouble.cause, trouble.scope, trouble.summary)
    elif not incident and is_sustained and alert and alert.group:
        groups.retire(alert.group, "residual_memory")
    if incident and alert:
        Alert.objects.filter(pk=alert.pk).update(incident=incident)


def _is_serious(fleet: FleetSnapshot, alert: Alert) -> bool:
    """Memory that grows is worth an alert long before it is worth holding a host back."""
    if alert.host is None or alert.kind not in (AlertKind.MEMORY_MARGIN, AlertKind.RESIDUAL_MEMORY):
        return True
    is_tight = alert.host.memory_share < 2 * fleet.get_memory_threshold(alert.host)
    if is_tight or alert.group is None:
        return is_tight
    # Browsers grow with use, and are retired for it. This one is far ahead of that.
    is_young = (fleet.at - alert.group.created_at).total_seconds() < settings.GROUP_MAX_AGE_S / 4
    return is_young and (alert.group.residual_bytes or 0) >= settings.GROUP_MAX_RESIDUAL_MB * MB / 2


def _get_shortage(fleet: FleetSnapshot, host: Host) -> Cause | None:
    # A heartbeat comes before the agent's verdict on it, and an agent that is stopping gives none.
    if host.short_since is None or not (host.shortage or host.memory_share < fleet.get_memory_threshold(host)):
        return None
    return Cause(host.shortage or Shortage.MEMORY)


def _describe_shortage(fleet: FleetSnapshot, host: Host, cause: Cause) -> str:
    if cause == Cause.DISK:
        return f"{(host.disk_free_bytes or 0) / 2**20:.0f} MB of its disk are free."
    if cause == Cause.PROCESSES:
        return f"Only {host.pids_available} more processes and threads can start under its pids.max of {host.pids_max}."
    return (
        f"{host.memory_share:.0%} of its memory is available, and {fleet.get_memory_threshold(host):.0%} is the least."
    )


def _find_symptoms(fleet: FleetSnapshot, alerts: Sequence[Alert]) -> Iterator[Symptom]:
    heard = {it.pk: it for it in fleet.hosts if fleet.is_reporting(it) and it.mode != Mode.RETIRED}
    for number, host_id, its_cause in _UNPROVEN():
        if host_id in heard:
            yield Symptom(Cause(its_cause), heard[host_id], f"It was retired in incident {number}, before a recovery.")
    for host in heard.values():
        cause = _get_shortage(fleet, host)
        if (
            cause
            and host.short_since
            and host.heartbeat_at - host.short_since >= periods.to_timedelta(periods.EMERGENCY)
        ):
            yield Symptom(cause, host, _describe_shortage(fleet, host, cause))
    # Hosts first: a class's trouble may be only their symptom.
    for alert in sorted((it for it in alerts if not it.incident_id), key=lambda it: it.host_id is None):
        if (scope := alert.host or alert.workload_class) and alert.seen_at == fleet.at:
            yield Symptom(alert_services.CAUSES[AlertKind(alert.kind)], scope, alert.summary, alert)


def _find_explaining_incident(fleet: FleetSnapshot, trouble: Symptom, incidents: Sequence[Incident]) -> Incident | None:
    """A backlog behind a host that is in trouble, or behind another class, has that for its cause."""
    if trouble.cause != Cause.BACKLOG or not isinstance(trouble.scope, WorkloadClass):
        return None
    hosts = set(fleet.get_hosts_for(trouble.scope))
    for incident in incidents:
        hog = incident.workload_class if incident.cause == Cause.MONOPOLY else None
        if incident.scope in (trouble.scope, *hosts) or (hog and hosts & set(fleet.get_hosts_for(hog))):
            return incident
    return None


def _record_recurrence(fleet: FleetSnapshot, incident: Incident, trouble: Symptom) -> None:
    why = f"The condition has returned. {trouble.summary}"
    transitions.transition(fleet, incident, IncidentState.HELD, why, returns=incident.returns + 1, present_at=fleet.at)


def _get_groups_to_drain(fleet: FleetSnapshot, incident: Incident) -> list[Group]:
    its = [it for it in fleet.groups if it.host_id == incident.host_id and not it.reservation_id]
    if incident.cause == Cause.LEAK:
        leaking = set(incident.alerts.values_list("group", flat=True))
        return [it for it in its if it.pk in leaking]
    return (
        [it for it in its if it.created_at <= incident.contained_at] if incident.cause in _CAUSES_THAT_DRAIN_ALL else []
    )


def _get_affected_leases(incident: Incident, draining: Sequence[Group]) -> QuerySet[Lease]:
    """The work that was under way in its scope when it was contained."""
    leases = Lease.objects.filter(ended_at=None).select_related("attempt", "job__workload_class")
    if incident.host:
        return leases.filter(group__in=draining)
    return leases.filter(attempt__counts_for=incident.workload_class, attempt__started_at__lte=incident.contained_at)


def is_condition_present(fleet: FleetSnapshot, incident: Incident) -> bool:
    """The condition as it is now, where an alert looks back over minutes."""
    host = incident.host
    if host is None:
        assert incident.workload_class
        return _is_present_in_class(fleet, incident.workload_class, incident.cause)
    if incident.cause == Cause.LAUNCH:
        return not fleet.is_reporting(host) or bool(alert_services.get_failed_launches(host))
    return not fleet.is_reporting(host) or _get_shortage(fleet, host) == incident.cause


def _is_present_in_class(fleet: FleetSnapshot, workload_class: WorkloadClass, cause: str) -> bool:
    if cause == Cause.BACKLOG:
        return fleet.queues[workload_class.pk].age_s >= workload_class.queue_max_age_s * alert_rules.QUEUE_AGE_FLOOR
    its = Reading.objects.filter(scope=Scope.CLASS, subject=workload_class.name, is_summary=False)
    if cause == Cause.MONOPOLY:
        return its.filter(at=fleet.at, levels__keeps_out__gt=0).exists()
    last_quarter = its.filter(at__gt=fleet.at - periods.to_timedelta(periods.TREND / 4))
    return cause == Cause.TIMEOUTS and alert_rules.is_mostly_timeouts(list(last_quarter))


def advance(fleet: FleetSnapshot, incident: Incident) -> None:
    if incident.host and incident.host.mode == Mode.RETIRED:
        transitions.close(fleet, incident, "Its host has been retired.", authorised_by=None)
        return
    if is_condition_present(fleet, incident):
        transitions.update_fields(incident, present_at=fleet.at)
    # What was running goes on beside the recovery, so one long job does not keep a host that is well again stopped.
    _cancel_running(fleet, incident, _get_affected_leases(incident, _get_groups_to_drain(fleet, incident)))
    if recovery.is_under_way(incident):
        _advance_recovery(fleet, incident)
    else:
        _contain(fleet, incident)
    transitions.sync_restraint(fleet, incident)


def _contain(fleet: FleetSnapshot, incident: Incident) -> None:
    draining = _get_groups_to_drain(fleet, incident)
    for group in (it for it in draining if it.state not in (GroupState.DRAINING, GroupState.CLOSING)):
        groups.close_if_pending(group, "incident")
        groups.drain(group, "incident")
    if incident.cause == Cause.LAUNCH:  # a stopped host that has a browser would never try another
        for group in (it for it in fleet.groups if it.host_id == incident.host_id and not it.reservation_id):
            if group.ready_at and group.ready_at <= incident.since:
                groups.retire(group, "incident")
    if incident.host or incident.state == IncidentState.CONTAINING:
        _cancel_queued(fleet, incident)
    if incident.state == IncidentState.HELD or incident.cause == Cause.DECLARED:
        return
    if incident.present_at == fleet.at:
        _escalate(fleet, incident, is_drained=not draining)
    elif fleet.at - incident.present_at >= periods.to_timedelta(periods.EMERGENCY):
        transitions.transition(
            fleet, incident, IncidentState.RECOVERING, "The condition is not there now.", present_at=fleet.at
        )


def _cancel_running(fleet: FleetSnapshot, incident: Incident, running: QuerySet[Lease]) -> None:
    late = []
    for lease in running:
        job, grace_s = lease.job, lease.job.workload_class.incident_finish_within_s
        is_overdue = fleet.at > lease.attempt.started_at + timedelta(seconds=job.timeout_s + GRACE_S)
        warned_s = (fleet.at - max(incident.contained_at, lease.attempt.started_at)).total_seconds()
        if not job.cancel_requested_at and (is_overdue or (grace_s is not None and warned_s > grace_s)):
            job_transitions.request_cancellation(job.pk)
            late.append(job.pk)
    if late:
        event_log.record("response.cancelled_jobs", incident.pk, running=len(late), queued=0)


def _cancel_queued(fleet: FleetSnapshot, incident: Incident) -> None:
    queued: list[UUID] = []
    for workload_class in incident.affected.filter(incident_queued=QueuedInIncident.CANCEL):
        jobs = Job.objects.filter(
            workload_class=workload_class, state=JobState.QUEUED, trial_host=None, queued_at__lte=incident.since
        )
        if host := incident.host:
            others = [it for it in fleet.get_hosts_for(workload_class) if it != host and it.region_id == host.region_id]
            is_stranded = fleet.get_limits(host.region_id).get_stopping_incident(host.pk) and not any(
                map(fleet.is_available, others)
            )
            jobs = jobs.filter(region=host.region_id) if is_stranded else jobs.none()
        queued += jobs.values_list("pk", flat=True)[:CANCEL_BATCH_SIZE]
    job_transitions.cancel_queued(queued)
    if queued:
        event_log.record("response.cancelled_jobs", incident.pk, running=0, queued=len(queued))


def _escalate(fleet: FleetSnapshot, incident: Incident, *, is_drained: bool) -> None:
    host = incident.host
    if host is None or not fleet.is_reporting(host) or incident.cause not in _SHORTAGES:
        return
    has_had_time = is_drained and fleet.at - incident.since >= periods.to_timedelta(periods.OBSERVATION)
    then = incident.figures.get("memory_share", 0) if incident.cause == Cause.MEMORY else -1
    if not rules.has_worsened(then, host.memory_share, has_had_time=has_had_time):
        return
    if not transitions.is_last_host(fleet, host):
        transitions.transition(
            fleet, incident, IncidentState.HELD, "Stopping its work has not helped, so the host is taken out."
        )
    elif not incident.figures.get("is_kept"):
        transitions.update_fields(incident, figures=incident.figures | {"is_kept": True})
        event_log.record("response.host_kept", incident.pk, host=host.name)


def _advance_recovery(fleet: FleetSnapshot, incident: Incident) -> None:
    if incident.state == IncidentState.RECOVERING:
        recovery.advance_rounds(fleet, incident)
    if unmet := [it.detail for it in recovery.build_checklist(fleet, incident) if not it.is_met]:
        if incident.state == IncidentState.VERIFIED:
            why = f"A check is no longer met. {unmet[0]}"
            transitions.transition(
                fleet, incident, IncidentState.RECOVERING, why, recovery_began_at=incident.recovery_began_at
            )
        return
    if incident.state == IncidentState.RECOVERING:
        transitions.transition(fleet, incident, IncidentState.VERIFIED, "The recovery has passed its checks.")
    if owners := _get_preauthorised_classes(incident):
        names = ", ".join(sorted({it.owner.username for it in owners}))
        transitions.close(fleet, incident, f"{names} authorised the normal limit beforehand.", owners[0].owner)


def _get_preauthorised_classes(incident: Incident) -> list[WorkloadClass]:
    """Not for what a person opened, or what has come back."""
    classes = list(incident.affected.select_related("owner").order_by("name"))
    is_given = all(
        it.incident_unattended and it.owner.is_active and not accounts.has_expired(it.owner) for it in classes
    )
    return classes if is_given and not incident.returns and incident.cause != Cause.DECLARED else []

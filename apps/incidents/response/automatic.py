"""Open, contain and recover from incidents automatically. Each step is bounded and idempotent."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple
from uuid import UUID

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet

from apps.core.auth import accounts
from apps.core.db import outages
from apps.core.events import event_log
from apps.core.states import Mode
from apps.core.units import MB
from apps.fleet import groups
from apps.fleet.models import Group, GroupState, Host, Shortage
from apps.incidents import periods
from apps.incidents.alerts import rules as alert_rules
from apps.incidents.alerts import services as alert_services
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Alert, AlertKind, Cause, Incident, IncidentState, Reading, Scope
from apps.incidents.response import recovery, rules, transitions
from apps.incidents.response.selectors import get_open_incidents
from apps.incidents.response.transitions import transition
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Lease
from apps.jobspec.attempt import GRACE_S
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


@contextmanager
def _isolate_errors() -> Iterator[None]:
    """Log an error and roll back its savepoint, so that one failed response stops neither the others nor the alerts."""
    try:
        with transaction.atomic():
            yield
    except outages.UNAVAILABLE:
        raise
    except Exception:
        logger.exception("Automatic incident response failed. It will be retried in the next cycle.")


def respond(fleet: FleetSnapshot, alerts: Sequence[Alert]) -> None:
    """Open incidents for new symptoms, and advance the open ones. The caller holds the monitor's lock."""
    for symptom in _find_symptoms(fleet, alerts):
        with _isolate_errors():
            _handle_symptom(fleet, symptom)
    for incident in get_open_incidents():
        with _isolate_errors():
            advance(fleet, incident)


def _handle_symptom(fleet: FleetSnapshot, symptom: Symptom) -> None:
    incidents, alert = list(get_open_incidents()), symptom.alert
    incident = next((row for row in incidents if (row.cause, row.scope) == (symptom.cause, symptom.scope)), None)
    is_serious = not alert or _is_serious(fleet, alert)
    if incident and recovery.is_under_way(incident):
        if is_serious:
            _record_recurrence(fleet, incident, symptom)
        else:
            incident = None
    incident = incident or _find_explaining_incident(fleet, symptom, incidents)
    is_sustained = not alert or alert.seen_at - alert.raised_at >= periods.to_timedelta(periods.SUSTAINED)
    if not incident and is_sustained and is_serious:
        incident = transitions.open_incident(fleet, symptom.cause, symptom.scope, symptom.summary)
    elif not incident and is_sustained and alert and alert.group:
        groups.retire(alert.group, "residual_memory")
    if incident and alert:
        Alert.objects.filter(pk=alert.pk).update(incident=incident)


def _is_serious(fleet: FleetSnapshot, alert: Alert) -> bool:
    """Return true if the alert justifies an incident. Growing memory raises an alert long before it does."""
    if alert.host is None or alert.kind not in (AlertKind.MEMORY_MARGIN, AlertKind.RESIDUAL_MEMORY):
        return True
    is_tight = alert.host.memory_share < 2 * fleet.get_memory_threshold(alert.host)
    if is_tight or alert.group is None:
        return is_tight
    # Browsers grow with use and are routinely replaced. It is serious only if one grows much faster than that.
    is_young = (fleet.at - alert.group.created_at).total_seconds() < settings.GROUP_MAX_AGE_S / 4
    return is_young and (alert.group.residual_bytes or 0) >= settings.GROUP_MAX_RESIDUAL_MB * MB / 2


def _get_shortage(fleet: FleetSnapshot, host: Host) -> Cause | None:
    # The heartbeat is stored before the agent sets `shortage`, and an agent that is stopping never sets it.
    if host.short_since is None or not (host.shortage or host.memory_share < fleet.get_memory_threshold(host)):
        return None
    return Cause(host.shortage or Shortage.MEMORY)


def _describe_shortage(fleet: FleetSnapshot, host: Host, cause: Cause) -> str:
    if cause == Cause.DISK:
        return f"{(host.disk_free_bytes or 0) / 2**20:.0f} MB of its disk are free."
    if cause == Cause.PROCESSES:
        return f"Only {host.pids_available} more processes and threads can start under its pids.max of {host.pids_max}."
    threshold = fleet.get_memory_threshold(host)
    return f"{host.memory_share:.0%} of its memory is available, and {threshold:.0%} is the least."


def _find_symptoms(fleet: FleetSnapshot, alerts: Sequence[Alert]) -> Iterator[Symptom]:
    reporting = {host.pk: host for host in fleet.hosts if fleet.is_reporting(host) and host.mode != Mode.RETIRED}
    # Retiring a host closes its incident without a recovery, so the incident reopens if the host is resumed.
    later = Incident.objects.filter(host=OuterRef("host"), cause=OuterRef("cause"), pk__gt=OuterRef("pk"))
    closed = Incident.objects.filter(host__isnull=False, closed_at__isnull=False, authorised_by=None)
    unproven = closed.filter(~Exists(later)).exclude(host__mode=Mode.RETIRED)
    for incident_id, host_id, previous_cause in unproven.values_list("pk", "host", "cause"):
        if host_id in reporting:
            summary = f"It was retired in incident {incident_id}, before a recovery."
            yield Symptom(Cause(previous_cause), reporting[host_id], summary)
    min_duration = periods.to_timedelta(periods.EMERGENCY)
    for host in reporting.values():
        has_lasted = host.short_since and host.heartbeat_at - host.short_since >= min_duration
        if has_lasted and (cause := _get_shortage(fleet, host)):
            yield Symptom(cause, host, _describe_shortage(fleet, host, cause))
    # Hosts first, because a class's problem may be only a symptom of a host's.
    for alert in sorted((alert for alert in alerts if not alert.incident_id), key=lambda alert: alert.host_id is None):
        if (scope := alert.host or alert.workload_class) and alert.seen_at == fleet.at:
            yield Symptom(alert_services.CAUSES[alert.kind], scope, alert.summary, alert)


def _find_explaining_incident(fleet: FleetSnapshot, symptom: Symptom, incidents: Sequence[Incident]) -> Incident | None:
    """Return the incident that explains a class's backlog: one on its hosts, or another class's monopoly."""
    if symptom.cause != Cause.BACKLOG or not isinstance(symptom.scope, WorkloadClass):
        return None
    hosts = set(fleet.get_hosts_for(symptom.scope))
    for incident in incidents:
        monopolist = incident.workload_class if incident.cause == Cause.MONOPOLY else None
        if incident.scope in (symptom.scope, *hosts) or (monopolist and hosts & set(fleet.get_hosts_for(monopolist))):
            return incident
    return None


def _record_recurrence(fleet: FleetSnapshot, incident: Incident, symptom: Symptom) -> None:
    why = f"The condition has returned. {symptom.summary}"
    transition(fleet, incident, IncidentState.HELD, why, returns=incident.returns + 1, present_at=fleet.at)


def _get_groups_to_drain(fleet: FleetSnapshot, incident: Incident) -> list[Group]:
    host_groups = fleet.get_groups_on(incident.host_id)
    if incident.cause == Cause.LEAK:
        leaking = set(incident.alerts.values_list("group", flat=True))
        return [group for group in host_groups if group.pk in leaking]
    if incident.cause in _CAUSES_THAT_DRAIN_ALL:
        return [group for group in host_groups if group.created_at <= incident.contained_at]
    return []


def _get_affected_leases(incident: Incident, draining: Sequence[Group]) -> QuerySet[Lease]:
    """Return the leases that were running in the incident's scope when it was contained."""
    leases = Lease.objects.filter(ended_at=None).select_related("attempt", "job__workload_class")
    if incident.host:
        return leases.filter(group__in=draining)
    return leases.filter(attempt__counts_for=incident.workload_class, attempt__started_at__lte=incident.contained_at)


def is_condition_present(fleet: FleetSnapshot, incident: Incident) -> bool:
    """Return true if the incident's condition holds right now. An alert, by contrast, looks back over minutes."""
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
    readings = Reading.objects.filter(scope=Scope.CLASS, subject=workload_class.name, is_summary=False)
    if cause == Cause.MONOPOLY:
        return readings.filter(at=fleet.at, levels__keeps_out__gt=0).exists()
    last_quarter = readings.filter(at__gt=fleet.at - periods.to_timedelta(periods.TREND / 4))
    return cause == Cause.TIMEOUTS and alert_rules.is_mostly_timeouts(list(last_quarter))


def advance(fleet: FleetSnapshot, incident: Incident) -> None:
    if incident.host and incident.host.mode == Mode.RETIRED:
        transitions.close(fleet, incident, "Its host has been retired.", authorised_by=None)
        return
    if is_condition_present(fleet, incident):
        transitions.update_fields(incident, present_at=fleet.at)
    # Running jobs may continue during the recovery, so that one long job does not keep a healthy host stopped.
    _cancel_running(fleet, incident, _get_affected_leases(incident, _get_groups_to_drain(fleet, incident)))
    if recovery.is_under_way(incident):
        _advance_recovery(fleet, incident)
    else:
        _contain(fleet, incident)
    transitions.sync_restraint(fleet, incident)


def _contain(fleet: FleetSnapshot, incident: Incident) -> None:
    draining = _get_groups_to_drain(fleet, incident)
    for group in (group for group in draining if group.state not in (GroupState.DRAINING, GroupState.CLOSING)):
        groups.close_if_pending(group, "incident")
        groups.drain(group, "incident")
    if incident.cause == Cause.LAUNCH:  # a stopped host that has a browser would never launch another
        for group in fleet.get_groups_on(incident.host_id):
            if group.ready_at and group.ready_at <= incident.since:
                groups.retire(group, "incident")
    if incident.host or incident.state == IncidentState.CONTAINING:
        _cancel_queued(fleet, incident)
    if incident.state == IncidentState.HELD or incident.cause == Cause.DECLARED:
        return
    if incident.present_at == fleet.at:
        _escalate(fleet, incident, is_drained=not draining)
    elif fleet.at - incident.present_at >= periods.to_timedelta(periods.EMERGENCY):
        transition(fleet, incident, IncidentState.RECOVERING, "The condition is not there now.", present_at=fleet.at)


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
        jobs = workload_class.jobs.queued().without_trials().filter(queued_at__lte=incident.since)
        if host := incident.host:
            others = [other for other in fleet.get_hosts_for(workload_class, host.region_id) if other != host]
            is_stranded = fleet.get_stopping_incident(host) and not any(map(fleet.is_available, others))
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
    share_then = incident.figures.get("memory_share", 0) if incident.cause == Cause.MEMORY else -1
    if not rules.has_worsened(share_then, host.memory_share, has_had_time=has_had_time):
        return
    if not transitions.is_last_host(fleet, host):
        transition(fleet, incident, IncidentState.HELD, "Stopping its work has not helped, so the host is taken out.")
    elif not incident.figures.get("is_kept"):
        transitions.update_fields(incident, figures=incident.figures | {"is_kept": True})
        event_log.record("response.host_kept", incident.pk, host=host.name)


def _advance_recovery(fleet: FleetSnapshot, incident: Incident) -> None:
    if incident.state == IncidentState.RECOVERING:
        recovery.advance_rounds(fleet, incident)
    if unmet := [check.detail for check in recovery.build_checklist(fleet, incident) if not check.is_met]:
        if incident.state == IncidentState.VERIFIED:
            why = f"A check is no longer met. {unmet[0]}"
            transition(fleet, incident, IncidentState.RECOVERING, why, recovery_began_at=incident.recovery_began_at)
        return
    if incident.state == IncidentState.RECOVERING:
        transition(fleet, incident, IncidentState.VERIFIED, "The recovery has passed its checks.")
    if owners := _get_preauthorising_owners(incident):
        names = ", ".join(sorted({owner.username for owner in owners}))
        transitions.close(fleet, incident, f"{names} authorised the normal limit beforehand.", owners[0])


def _get_preauthorising_owners(incident: Incident) -> list[User]:
    """Return the classes' owners if all allow unattended closing, and the incident was not declared or recurring."""
    classes = list(incident.affected.select_related("owner").order_by("name"))
    is_allowed = all(workload_class.incident_unattended for workload_class in classes)
    owners = [workload_class.owner for workload_class in classes]
    is_allowed = is_allowed and all(owner.is_active and not accounts.has_expired(owner) for owner in owners)
    return owners if is_allowed and not incident.returns and incident.cause != Cause.DECLARED else []

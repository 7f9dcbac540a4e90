"""The checks that a recovery must pass, and the rounds of trial jobs that it runs to pass them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from apps.capacity import conditions
from apps.capacity.measurement import services as measurement_services
from apps.core.events import event_log
from apps.core.rendering.formats import format_duration
from apps.core.states import Mode
from apps.fleet.models import Host
from apps.incidents import periods
from apps.incidents.alerts import services as alert_services
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import AlertState, Incident, IncidentState, Reading, Round, Scope
from apps.incidents.response import rules, selectors
from apps.incidents.response.rules import AttemptSummary, RecoveryCriteria
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import OPEN_STATES, Attempt, Job, JobState
from apps.jobs.trials import services as trials
from apps.jobs.trials import settling
from apps.policies.models import WorkloadClass

MIN_JOBS = 6
MAX_ROUNDS = 5
"""After this many failed rounds it waits for a review, so that a site that is down is not retried forever."""
_START_WITHIN_S = 300


@dataclass(frozen=True)
class RecoveryCheck:
    name: Literal["observation", "alerts", "work", "measurement"]
    is_met: bool
    detail: str


def build_checklist(fleet: FleetSnapshot, incident: Incident) -> list[RecoveryCheck]:
    """Return the checks of an incident that is recovering or verified."""
    classes = list(incident.affected.order_by("name"))
    left_s = periods.to_seconds(periods.OBSERVATION) - (fleet.at - incident.present_at).total_seconds()
    if incident.host and not fleet.is_reporting(incident.host):
        observation = RecoveryCheck("observation", False, f"The host {incident.host} is not running.")
    elif left_s > 0:
        seen = "The condition has been seen again. " if incident.present_at > incident.recovery_began_at else ""
        observation = RecoveryCheck("observation", False, f"{seen}It is watched for {format_duration(left_s)} more.")
    else:
        observation = RecoveryCheck("observation", True, "The condition has stayed away.")
    # Ignore a backlog alert that the incident only explains: its own reduced limit may be keeping that alert open.
    alerts = [alert for alert in incident.alerts.all() if alert_services.CAUSES[alert.kind] == incident.cause]
    open_alerts = [f"{alert} is still open: {alert.summary}" for alert in alerts if alert.state == AlertState.OPEN]
    detail = open_alerts[0] if open_alerts else "No alert of it is open."
    checks = [observation, RecoveryCheck("alerts", not open_alerts, detail)]
    checks += [RecoveryCheck("work", *_check_work(fleet, incident, workload_class)) for workload_class in classes]
    for workload_class in classes:
        if workload_class.name in incident.changed and _can_run_in_scope(fleet, incident, workload_class):
            checks.append(RecoveryCheck("measurement", *_check_measurement(fleet, incident, workload_class)))
    return checks


def get_rounds(incident: Incident, workload_class: WorkloadClass) -> list[Round]:
    """Return the rounds of the current recovery. Those from before the condition returned do not count."""
    rounds = incident.rounds.filter(workload_class=workload_class, started_at__gte=incident.recovery_began_at)
    return list(rounds.order_by("pk"))


def _get_hosts_in_scope(fleet: FleetSnapshot, incident: Incident, workload_class: WorkloadClass) -> list[Host]:
    return [host for host in fleet.get_hosts_for(workload_class) if incident.host_id in (None, host.pk)]


def _can_run_in_scope(fleet: FleetSnapshot, incident: Incident, workload_class: WorkloadClass) -> bool:
    return incident.host is None or incident.host in fleet.get_hosts_for(workload_class)


def _find_trial_host(fleet: FleetSnapshot, incident: Incident, workload_class: WorkloadClass) -> Host | None:
    for host in filter(fleet.is_unhindered, _get_hosts_in_scope(fleet, incident, workload_class)):
        if host.mode in (Mode.SERVING, Mode.PAUSED) and fleet.has_release(host, workload_class):
            return host
    return None


def _check_work(fleet: FleetSnapshot, incident: Incident, workload_class: WorkloadClass) -> tuple[bool, str]:
    """Return whether the class's work has passed a round, and the details."""
    rounds, subject = get_rounds(incident, workload_class), f"The work of {workload_class}"
    if rounds and rounds[-1].finished_at and not rounds[-1].faults:
        figures = rounds[-1].figures
        detail = f"{figures['succeeded']} of {figures['attempts']} jobs, with {figures['memory_share']:.0%} of memory"
        return True, f"{subject} completed with margin and clean closes: {detail} to spare."
    if not _can_run_in_scope(fleet, incident, workload_class):
        return True, f"The class {workload_class} no longer runs on {incident.host}."
    if rounds and not rounds[-1].finished_at:
        return False, f"{subject} is being tried."
    if rounds:
        review = f"`loadline incident review {incident.pk} --reason WHY` tries"
        again = review if are_rounds_exhausted(rounds) else "It will be tried"
        return False, f"{subject} did not pass. {' '.join(rounds[-1].faults)} {again} again."
    if incident.host and incident.host.mode == Mode.DRAINING:
        return False, f"{subject} waits for its host, which is drained: `loadline resume --host {incident.host}`."
    if not (host := _find_trial_host(fleet, incident, workload_class)):
        return False, f"{subject} waits for a host. Each is drained, reserved, stopped, short or not ready."
    try:
        trials.build_workload(workload_class, host.region)
    except trials.CannotRunTrial as refusal:
        return False, f"{subject} is judged on {MIN_JOBS} of its own jobs, yet to succeed. {refusal}"
    return False, f"{subject} is about to be tried."


def are_rounds_exhausted(rounds: Sequence[Round]) -> bool:
    failed = [trial_round for trial_round in rounds if trial_round.jobs and trial_round.faults]
    return len(failed) >= MAX_ROUNDS and bool(rounds[-1].faults)


def _check_measurement(fleet: FleetSnapshot, incident: Incident, workload_class: WorkloadClass) -> tuple[bool, str]:
    """Return whether a measurement made since the incident opened supports the class's limit, and the details."""
    hosts = list(filter(fleet.is_reporting, _get_hosts_in_scope(fleet, incident, workload_class)))
    measurements = measurement_services.get_recommending_measurements(workload_class)
    for measurement in measurements.filter(started_at__gt=incident.opened_at):
        region_id, shape = measurement.region_id, measurement.shape
        matching = [host for host in hosts if (host.region_id, host.shape) == (region_id, shape)]
        active_id = fleet.get_limits(region_id).get_active_release_id(workload_class.pk)
        if not matching or measurement.release_id != active_id or conditions.find_changes(measurement):
            continue
        limit = fleet.get_configured_limit(matching[0], workload_class).per_host
        if limit > (supported := measurement.recommended_limit or 0):
            command = f"loadline limit lower {workload_class} --per-host {supported}"
            return False, f"{measurement} supports {supported}, and the limit is {limit}. Run `{command}`."
        return True, f"{measurement} supports the limit of {workload_class}."
    command = f"loadline measure {workload_class}" + (f" --host {incident.host}" if incident.host else "")
    detail = f"It followed a change, so a new measurement comes first: `{command}`."
    try:
        trials.build_workload(workload_class, incident.host.region if incident.host else None)
    except trials.CannotRunTrial as refusal:
        detail += f" {refusal}"
    return False, detail


def advance_rounds(fleet: FleetSnapshot, incident: Incident) -> None:
    """Finish the current round or start the next. One class runs at a time, so that a round's figures are its own."""
    for workload_class in incident.affected.select_related("isolation", "profile", "owner").order_by("name"):
        rounds = get_rounds(incident, workload_class)
        last = rounds[-1] if rounds else None
        if last and not last.finished_at:
            if not Job.objects.filter(pk__in=last.jobs, state__in=OPEN_STATES).exists():
                _finish_round(fleet, last, list(Attempt.objects.filter(job__in=last.jobs).select_related("lease")))
            return
        if last and last.finished_at:
            pause = periods.to_timedelta(periods.EMERGENCY * 2 ** min(len(rounds), MAX_ROUNDS))
            if not last.faults or are_rounds_exhausted(rounds) or fleet.at - last.finished_at < pause:
                continue
        host = _find_trial_host(fleet, incident, workload_class)
        if host and _start_round(fleet, incident, workload_class, host, last):
            return


def _start_round(
    fleet: FleetSnapshot, incident: Incident, workload_class: WorkloadClass, host: Host, last: Round | None
) -> bool:
    """Submit trial jobs and return true. If the class cannot run trials, judge its live jobs and return false."""
    try:
        workload = trials.build_workload(workload_class, host.region)
    except trials.CannotRunTrial:
        since = last.finished_at if last and last.finished_at else incident.recovery_began_at
        attempts = selectors.get_live_attempts(workload_class, incident.host, since, fleet.at)
        # Application and policy errors say nothing about the host.
        attempts = [attempt for attempt in attempts if attempt.error_kind not in ("application", "policy")]
        if len(attempts) >= MIN_JOBS:
            fields = {"host_id": attempts[0].host_id, "started_at": attempts[0].started_at, "jobs": []}
            _finish_round(fleet, incident.rounds.create(workload_class=workload_class, **fields), attempts)
        return False
    count = max(MIN_JOBS, 3 * fleet.get_current_limit(host, workload_class).per_host)
    identities = itertools.cycle(workload.identities or [None])
    start_within_s = max(_START_WITHIN_S, count * workload.timeout_s)
    specs = [trials.TrialJobSpec(fleet.at, start_within_s, workload.timeout_s, next(identities)) for _ in range(count)]
    jobs = [str(job.pk) for job in trials.submit_to_host(host, workload, specs)]
    incident.rounds.create(workload_class=workload_class, host=host, jobs=jobs, started_at=fleet.at)
    return True


def _find_unsettled_jobs(trial_round: Round) -> set[UUID]:
    """Return the trial jobs that succeeded but count as failed. No job runs alone here, so a measurement decides."""
    settles_alone = measurement_services.is_known_to_settle_alone(trial_round.workload_class, trial_round.host.region)
    succeeded = Job.objects.filter(pk__in=trial_round.jobs, state=JobState.SUCCEEDED).only("warnings")
    return {job.pk for job in succeeded if settling.counts_as_failed(job.warnings, settles_alone=settles_alone)}


def _summarise_attempts(attempts: Sequence[Attempt], unsettled: set[UUID]) -> Iterator[AttemptSummary]:
    for attempt in sorted(attempts, key=lambda attempt: attempt.started_at):
        held_s = (attempt.finished_at - attempt.started_at).total_seconds() if attempt.finished_at else 0
        released_slot = attempt.lease.released_at is not None and not attempt.lease.fenced
        succeeded = not attempt.error_kind and attempt.job_id not in unsettled
        yield AttemptSummary(succeeded, held_s, attempt.timings_ms.get("close", 0) / 1000, released_slot)


def _finish_round(fleet: FleetSnapshot, trial_round: Round, attempts: Sequence[Attempt]) -> None:
    workload_class, host = trial_round.workload_class, trial_round.host
    readings = Reading.objects.filter(scope=Scope.HOST, subject=host.name, is_summary=False)
    gauges = readings.filter(at__gt=trial_round.started_at).values_list("levels", flat=True)
    least = min((levels["memory_share"] for levels in gauges if levels and "on_trial" not in levels), default=None)
    criteria = RecoveryCriteria(
        workload_class.objective_success_rate, workload_class.objective_p95_s, fleet.get_memory_threshold(host)
    )
    never_ran = [AttemptSummary(False, 0, 0, True)] * max(0, len(trial_round.jobs) - len(attempts))
    unsettled = _find_unsettled_jobs(trial_round)
    runs = [*_summarise_attempts(attempts, unsettled), *never_ran]
    trial_round.faults = rules.find_recovery_faults(runs, least, criteria)
    if trial_round.faults and unsettled:
        trial_round.faults.append(settling.describe_failures(len(unsettled)))
    trial_round.figures = selectors.get_attempt_figures(attempts) | {"memory_share": least or 0}
    trial_round.figures["succeeded"] -= len(unsettled)
    trial_round.finished_at = fleet.at
    trial_round.save()
    data: dict[str, Any] = {"class": workload_class.name, "host": host.name, "representative": bool(trial_round.jobs)}
    data |= {"faults": trial_round.faults, "figures": trial_round.figures}
    event_log.record("recovery.checked", trial_round.incident_id, **data)


def stop_rounds(fleet: FleetSnapshot, incident: Incident) -> None:
    for trial_round in incident.rounds.filter(finished_at=None):
        for job_id in Job.objects.filter(pk__in=trial_round.jobs, state__in=OPEN_STATES).values_list("pk", flat=True):
            job_transitions.request_cancellation(job_id)
        trial_round.finished_at, trial_round.faults = fleet.at, ["It was cut short."]
        trial_round.save()


def is_under_way(incident: Incident) -> bool:
    return incident.state in (IncidentState.RECOVERING, IncidentState.VERIFIED)

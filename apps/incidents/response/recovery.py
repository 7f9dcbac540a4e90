"""What a recovery must show, and the rounds of representative work that show it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from apps.capacity import conditions
from apps.capacity.measurement import services as measurement_services
from apps.core.events import event_log
from apps.core.rendering.formats import format_duration
from apps.core.states import Mode
from apps.fleet.models import OPERATIONAL_STATES, Host
from apps.incidents import periods
from apps.incidents.alerts import services as alert_services
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import AlertKind, AlertState, Incident, IncidentState, Reading, Round, Scope
from apps.incidents.response import rules, selectors
from apps.incidents.response.rules import AttemptSummary, RecoveryCriteria
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import OPEN_STATES, Attempt, Job
from apps.jobs.trials import services as trials
from apps.policies.models import WorkloadClass

MIN_JOBS = 6
MAX_ROUNDS = 5
"""Then it waits for a person, so that a site that is down is not asked for ever."""
_START_WITHIN_S = 300


class CheckResult(NamedTuple):
    name: str
    """`observation`, `alerts`, `work` or `measurement`."""
    is_met: bool
    detail: str


def build_checklist(fleet: FleetSnapshot, incident: Incident) -> list[CheckResult]:
    """For one that is recovering or verified."""
    classes = list(incident.affected.order_by("name"))
    left_s = periods.to_seconds(periods.OBSERVATION) - (fleet.at - incident.present_at).total_seconds()
    if incident.host and not fleet.is_reporting(incident.host):
        observation = CheckResult("observation", False, f"The host {incident.host} is not running.")
    elif left_s > 0:
        seen = "The condition has been seen again. " * (incident.present_at > incident.recovery_began_at)
        observation = CheckResult("observation", False, f"{seen}It is watched for {format_duration(left_s)} more.")
    else:
        observation = CheckResult("observation", True, "The condition has stayed away.")
    # Not a backlog that it explains, which its own lower limit may be keeping up.
    own = (it for it in incident.alerts.all() if alert_services.CAUSES[AlertKind(it.kind)] == incident.cause)
    standing = [f"{it} is still open: {it.summary}" for it in own if it.state == AlertState.OPEN]
    return [
        observation,
        CheckResult("alerts", not standing, standing[0] if standing else "No alert of it is open."),
        *(_check_work(fleet, incident, it) for it in classes),
        *(
            _check_measurement(fleet, incident, it)
            for it in classes
            if it.name in incident.changed and _can_run_in_scope(fleet, incident, it)
        ),
    ]


def get_rounds(incident: Incident, workload_class: WorkloadClass) -> list[Round]:
    """Of this recovery: what was shown before the condition returned shows nothing."""
    rounds = incident.rounds.filter(workload_class=workload_class, started_at__gte=incident.recovery_began_at)
    return list(rounds.order_by("pk"))


def _can_run_in_scope(fleet: FleetSnapshot, incident: Incident, workload_class: WorkloadClass) -> bool:
    return incident.host is None or incident.host in fleet.get_hosts_for(workload_class)


def _find_trial_host(fleet: FleetSnapshot, incident: Incident, workload_class: WorkloadClass) -> Host | None:
    for host in (it for it in fleet.get_hosts_for(workload_class) if incident.host_id in (None, it.pk)):
        in_force = fleet.get_limits(host.region_id)
        is_free = not (host.pk in in_force.reservations or in_force.get_stopping_incident(host.pk) or host.shortage)
        is_ready = (
            fleet.is_reporting(host) and host.state in OPERATIONAL_STATES and fleet.has_release(host, workload_class)
        )
        if is_ready and is_free and host.mode in (Mode.SERVING, Mode.PAUSED):
            return host
    return None


def _check_work(fleet: FleetSnapshot, incident: Incident, workload_class: WorkloadClass) -> CheckResult:
    rounds, of = get_rounds(incident, workload_class), f"The work of {workload_class}"
    if rounds and rounds[-1].finished_at and not rounds[-1].faults:
        figures = rounds[-1].figures
        detail = f"{figures['succeeded']} of {figures['attempts']} jobs, with {figures['memory_share']:.0%} of memory"
        return CheckResult("work", True, f"{of} completed with margin and clean closes: {detail} to spare.")
    if not _can_run_in_scope(fleet, incident, workload_class):
        return CheckResult("work", True, f"The class {workload_class} no longer runs on {incident.host}.")
    if rounds and not rounds[-1].finished_at:
        return CheckResult("work", False, f"{of} is being tried.")
    if rounds:
        review = f"`loadline incident review {incident.pk} --reason WHY` tries"
        again = review if are_rounds_exhausted(rounds) else "It will be tried"
        return CheckResult("work", False, f"{of} did not pass. {' '.join(rounds[-1].faults)} {again} again.")
    if incident.host and incident.host.mode == Mode.DRAINING:
        return CheckResult(
            "work", False, f"{of} waits for its host, which is drained: `loadline resume --host {incident.host}`."
        )
    if not (host := _find_trial_host(fleet, incident, workload_class)):
        return CheckResult(
            "work", False, f"{of} waits for a host. Each is drained, reserved, stopped, short or not ready."
        )
    try:
        trials.build_workload(workload_class, host.region)
    except trials.CannotRunTrial as why:
        return CheckResult("work", False, f"{of} is judged on {MIN_JOBS} of its own jobs, yet to succeed. {why}")
    return CheckResult("work", False, f"{of} is about to be tried.")


def are_rounds_exhausted(rounds: Sequence[Round]) -> bool:
    return sum(bool(it.jobs and it.faults) for it in rounds) >= MAX_ROUNDS and bool(rounds[-1].faults)


def _check_measurement(fleet: FleetSnapshot, incident: Incident, workload_class: WorkloadClass) -> CheckResult:
    hosts = [
        it for it in fleet.get_hosts_for(workload_class) if incident.host_id in (None, it.pk) and fleet.is_reporting(it)
    ]
    for it in measurement_services.get_recommending_measurements(workload_class).filter(
        started_at__gt=incident.opened_at
    ):
        alike = [host for host in hosts if (host.region_id, host.shape) == (it.region_id, it.shape)]
        if not alike or conditions.find_changes(it):
            continue
        in_force = fleet.get_limits(it.region_id)
        if it.release_id != in_force.get_active_release_id(workload_class.pk):
            continue
        if (limit := in_force.get_configured_limit(alike[0], workload_class.pk).per_host) > (
            most := it.recommended_limit or 0
        ):
            command = f"loadline limit lower {workload_class} --per-host {most}"
            return CheckResult(
                "measurement", False, f"{it} supports {most}, and the limit is {limit}. Run `{command}`."
            )
        return CheckResult("measurement", True, f"{it} supports the limit of {workload_class}.")
    command = f"loadline measure {workload_class}" + (f" --host {incident.host}" if incident.host else "")
    detail = f"It followed a change, so a new measurement comes first: `{command}`."
    try:
        trials.build_workload(workload_class, incident.host.region if incident.host else None)
    except trials.CannotRunTrial as why:
        detail += f" {why}"
    return CheckResult("measurement", False, detail)


def advance_rounds(fleet: FleetSnapshot, incident: Incident) -> None:
    """One class at a time, so that a round's figures are its own."""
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
        if (host := _find_trial_host(fleet, incident, workload_class)) and _start_round(
            fleet, incident, workload_class, host, last
        ):
            return


def _start_round(
    fleet: FleetSnapshot, incident: Incident, workload_class: WorkloadClass, host: Host, last: Round | None
) -> bool:
    try:
        what = trials.build_workload(workload_class, host.region)
    except trials.CannotRunTrial:
        since = last.finished_at if last and last.finished_at else incident.recovery_began_at
        attempts = selectors.get_live_attempts(workload_class, incident.host, since, fleet.at)
        # That a site turned a user's job down says nothing of the host.
        attempts = [it for it in attempts if it.error_kind not in ("application", "policy")]
        if len(attempts) >= MIN_JOBS:
            first = attempts[0]
            scope = {"incident": incident, "workload_class": workload_class, "host_id": first.host_id}
            _finish_round(fleet, Round.objects.create(**scope, jobs=[], started_at=first.started_at), attempts)
        return False
    count = max(MIN_JOBS, 3 * fleet.get_limits(host.region_id).get_current_limit(host, workload_class.pk).per_host)
    identities = itertools.cycle(what.identities or [None])
    patience_s = max(_START_WITHIN_S, count * what.timeout_s)
    turns = [trials.TrialJobSpec(fleet.at, patience_s, what.timeout_s, next(identities)) for _ in range(count)]
    jobs = [str(it.pk) for it in trials.submit_to_host(host, what, turns)]
    Round.objects.create(incident=incident, workload_class=workload_class, host=host, jobs=jobs, started_at=fleet.at)
    return True


def _summarise_attempts(attempts: Sequence[Attempt]) -> Iterator[AttemptSummary]:
    for it in sorted(attempts, key=lambda it: it.started_at):
        held_s = (it.finished_at - it.started_at).total_seconds() if it.finished_at else 0
        has_let_go = it.lease.released_at is not None and not it.lease.fenced
        yield AttemptSummary(not it.error_kind, held_s, it.timings_ms.get("close", 0) / 1000, has_let_go)


def _finish_round(fleet: FleetSnapshot, done: Round, attempts: Sequence[Attempt]) -> None:
    workload_class, host = done.workload_class, done.host
    readings = Reading.objects.filter(scope=Scope.HOST, subject=host.name, is_summary=False, at__gt=done.started_at)
    least = min(
        (it.levels["memory_share"] for it in readings if it.levels and "on_trial" not in it.levels), default=None
    )
    demands = RecoveryCriteria(
        workload_class.objective_success_rate, workload_class.objective_p95_s, fleet.get_memory_threshold(host)
    )
    never_ran = [AttemptSummary(False, 0, 0, True)] * max(0, len(done.jobs) - len(attempts))
    done.faults = rules.find_recovery_faults([*_summarise_attempts(attempts), *never_ran], least, demands)
    done.figures = selectors.get_attempt_figures(attempts) | {"memory_share": least or 0}
    done.finished_at = fleet.at
    done.save()
    data = {"class": workload_class.name, "host": host.name, "faults": done.faults, "figures": done.figures}
    event_log.record(
        "recovery.checked", done.incident_id, actor=None, wake=False, representative=bool(done.jobs), **data
    )


def stop_rounds(fleet: FleetSnapshot, incident: Incident) -> None:
    for it in incident.rounds.filter(finished_at=None):
        for job_id in Job.objects.filter(pk__in=it.jobs, state__in=OPEN_STATES).values_list("pk", flat=True):
            job_transitions.request_cancellation(job_id)
        it.finished_at, it.faults = fleet.at, ["It was cut short."]
        it.save()


def is_under_way(incident: Incident) -> bool:
    return incident.state in (IncidentState.RECOVERING, IncidentState.VERIFIED)

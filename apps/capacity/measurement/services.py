"""Start, cancel and conclude measurements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from apps.capacity import conditions
from apps.capacity.evidence import Evidence, Recommendation
from apps.capacity.measurement import durations, mixed_classes, warm_comparison
from apps.capacity.models import MEASUREMENT, OPEN_STATES, Measurement, MeasurementState
from apps.core.db import advisory_locks
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import ConfirmationRequired, Conflict, EvidenceMissing, Invalid, NoEligibleHost
from apps.core.events import event_log
from apps.core.states import Mode
from apps.fleet import hosts
from apps.fleet.models import Host, ReservationState
from apps.jobs.trials import reservations
from apps.jobs.trials import services as trials
from apps.jobs.trials.services import TrialWorkload
from apps.policies import permissions
from apps.policies.models import Region, Release, WorkloadClass
from apps.runner.djangoq import broker


@dataclass(frozen=True)
class MeasurementRequest:
    """What a user asks to measure. `propose` chooses the host, the region and the release if they are None."""

    workload_class: WorkloadClass
    quick: bool = False
    host: Host | None = None
    region: Region | None = None
    release: Release | None = None
    together_with: Sequence[WorkloadClass] = ()
    compare_warm: bool = False


@dataclass(frozen=True)
class MeasurementProposal:
    """What a measurement would do, for the user to confirm."""

    host: Host
    release: Release
    mix: dict[str, float]
    expected_s: float
    notices: list[str]


def parse_measurement_request(
    name: str,
    others: Sequence[str],
    *,
    quick: bool,
    host: str | None,
    region: str | None,
    release: str | None,
    compare_warm: bool = False,
) -> MeasurementRequest:
    """Build a request from the names that a user gave to the API or a command."""
    classes = WorkloadClass.objects.all()
    return MeasurementRequest(
        get_by_name(classes, name, "class"),
        quick=quick,
        host=None if host is None else get_by_name(Host.objects.all(), host, "host"),
        region=None if region is None else get_by_name(Region.objects.all(), region, "region"),
        release=None if release is None else get_by_name(Release.objects.all(), release, "release"),
        together_with=[get_by_name(classes, other, "with") for other in others],
        compare_warm=compare_warm,
    )


def require_can_measure(user: User, workload_class: WorkloadClass) -> None:
    message = f"Only its owner, an operator or an admin can measure the class {workload_class}."
    permissions.require(permissions.can_run_trials(user, workload_class), message)


def propose(actor: User, request: MeasurementRequest) -> MeasurementProposal:
    """Validate the request as `start` does, and return what it would do. Nothing is written."""
    classes = list(dict.fromkeys([request.workload_class, *request.together_with]))
    for workload_class in classes:
        require_can_measure(actor, workload_class)
    if request.host and request.region and request.host.region != request.region:
        raise Invalid(f"The host {request.host} is in the region {request.host.region}.", "region")
    if request.compare_warm and len(classes) > 1:
        raise Invalid("Warm contexts are compared for one class at a time.", "compare_warm")
    if request.compare_warm and (obstacle := warm_comparison.find_obstacle(request.workload_class)):
        raise Invalid(obstacle, "compare_warm")
    trial = trials.build_workload(request.workload_class, request.host.region if request.host else request.region)
    workloads = [trial, *(trials.build_workload(other, trial.region) for other in classes[1:])]
    release = request.release or Release.objects.active_for(request.workload_class, trial.region)
    assert release is not None, "a host has joined"
    host = choose_host(workloads, [release], request.host)
    mix = mixed_classes.compute_job_shares(classes, trial.region) if len(classes) > 1 else {}
    for workload_class in classes if mix else ():
        get_current_recommendation(workload_class, host, release)

    lengths = durations.QUICK if request.quick else durations.FULL
    expected_s = lengths.expected_s
    longest_s = durations.get_max_duration_s(quick=request.quick, timeout_s=trial.timeout_s)
    if request.compare_warm:
        expected_s += lengths.warm_comparison_s if request.quick else 2 * lengths.step.max_s
        longest_s += lengths.warm_comparison_s
    lasting = f"about {_format_minutes(expected_s)}, and " if expected_s < longest_s else ""
    notices = build_notices([host], workloads, f"{lasting}{_format_minutes(longest_s)} at most")
    if request.compare_warm:
        notices.append(
            "At the end, some trial jobs reuse browser contexts. The class's own jobs and policy do not change."
        )
    return MeasurementProposal(host, release, mix, expected_s, notices)


def _format_minutes(seconds: float) -> str:
    return f"{math.ceil(seconds / 60)} minutes"


def build_notices(reserved: Sequence[Host], workloads: Sequence[TrialWorkload], lasting: str) -> list[str]:
    notices = [f"The host {host} will take no other work for {lasting}." for host in reserved]
    dependent = {row.name for host in reserved for row in reservations.get_dependent_classes(host, besides=reserved)}
    if dependent:
        notices.append(
            f"No other host can run: {', '.join(sorted(dependent))}. Accepted jobs finish first, which adds to that. "
            "Until the end, new ones are refused with 503 and the time to wait."
        )
    for trial in workloads:
        more = " and more" if len(trial.identities) > 5 else ""
        names = ", ".join(identity.name for identity in trial.identities[:5]) + more
        logged_in = f", logged in as {names}" if names else ""
        acts = ", and acts on the site each time" if trial.submission.acts else ""
        notices.append(f"The representative job of {trial.workload_class} runs hundreds of times{logged_in}{acts}.")
    return notices


def choose_host(workloads: Sequence[TrialWorkload], releases: Sequence[Release], named: Host | None) -> Host:
    """Return the host that can run all the jobs on all the releases, and on which the fewest classes depend."""
    everywhere = set.intersection(*({*trial.hosts} for trial in workloads))
    reserved = dict(reservations.live().values_list("host", "purpose"))

    def obstacle(host: Host) -> str | None:
        if host not in everywhere:
            return "may not run the class"
        if not hosts.live().filter(pk=host.pk).exists():
            return "is not ready"
        if lacking := set(releases) - set(host.releases.all()):
            return f"does not hold the release “{lacking.pop()}”"
        if host.pk in reserved:
            return f"is reserved for {reserved[host.pk]}"
        return f"is short of {host.shortage}" if host.shortage else None

    candidates = [named] if named else sorted(everywhere, key=lambda host: host.name)
    obstacles = {host: obstacle(host) for host in candidates}
    if not (able := [host for host, reason in obstacles.items() if reason is None]):
        reasons = "; ".join(f"{host} {reason}" for host, reason in obstacles.items())
        reasons = reasons or "none may run all of the classes"
        raise NoEligibleHost(f"No host can take the trial: {reasons}.", *(["host"] if named else []))
    return min(able, key=lambda host: (len(reservations.get_dependent_classes(host)), host.mode != Mode.SERVING))


def get_recommending_measurements(workload_class: WorkloadClass) -> QuerySet[Measurement]:
    """Return the class's measurements that recommend a limit, newest first."""
    return workload_class.measurements.filter(recommended_limit__isnull=False).order_by("-pk")


def is_known_to_settle_alone(workload_class: WorkloadClass, region: Region) -> bool:
    """Return true if the latest conclusive measurement ran the present representative job, and it settled alone."""
    latest = get_recommending_measurements(workload_class).filter(region=region).first()
    if latest is None or not latest.evidence.settles_alone:
        return False
    current = conditions.get_current_conditions(workload_class, region)
    return bool(latest.conditions["representative"] == current["representative"])


def get_current_recommendation(workload_class: WorkloadClass, host: Host, release: Release) -> Recommendation:
    measurements = get_recommending_measurements(workload_class)
    latest = measurements.filter(region=host.region_id, release=release, shape=host.shape).first()
    if latest is None or conditions.find_changes(latest) or not (recommendation := latest.evidence.recommendation):
        message = f"The class {workload_class} has no current measurement on the shape of the host {host}."
        raise EvidenceMissing(f"{message} Measure it alone first.")
    return recommendation


@transaction.atomic
def start(actor: User, request: MeasurementRequest, *, confirmed: bool) -> Measurement:
    # Without the lock, two concurrent starts would each assume that the other's host stays in service.
    advisory_locks.acquire("reservations")
    proposal = propose(actor, request)
    if not confirmed:
        raise ConfirmationRequired(" ".join([*proposal.notices, "This needs confirmation."]))
    host, workload_class = proposal.host, request.workload_class
    purpose = f"a measurement of {workload_class}"
    evidence = Evidence(
        objectives=mixed_classes.get_objectives(workload_class),
        identities=workload_class.identities.count(),
        memory_bytes=host.memory_bytes,
        emergency_memory=host.emergency_memory,
    )
    measurement = Measurement.objects.create(
        workload_class=workload_class,
        region=host.region,
        release=proposal.release,
        host=host,
        reservation=reservations.reserve(actor, host, proposal.release, purpose, proposal.expected_s),
        requested_by=actor,
        quick=request.quick,
        compare_warm=request.compare_warm,
        mix=proposal.mix,
        shape=host.shape,
        os_image=host.os_image,
        network_class=host.network_class,
        conditions=conditions.get_current_conditions(workload_class, host.region),
        progress="Waiting for the host.",
        document=evidence.model_dump(mode="json"),
    )
    event_log.record("measurement.waiting", measurement.pk, actor=actor, **_build_event_data(measurement))
    queue = reservations.get_task_queue_name(measurement.reservation_id)
    broker.enqueue_task(queue, "apps.capacity.tasks.run_measurement", measurement.pk)
    return measurement


def _dump_without_recommendation(evidence: Evidence) -> dict[str, Any]:
    return evidence.model_dump(mode="json") | {"recommendation": None}


def _build_event_data(measurement: Measurement) -> dict[str, Any]:
    workload_class, host, release = measurement.workload_class, measurement.host, measurement.release
    return {"class": workload_class.name, "host": host.name, "release": release.name}


def mark_running(measurement: Measurement) -> bool:
    """Move the measurement to `running`. Return false for a duplicate task, or one that arrives after a cancel."""
    data = _build_event_data(measurement)
    return MEASUREMENT.move(measurement, MeasurementState.RUNNING, fields={"started_at": Now()}, **data)


@transaction.atomic
def save_progress(measurement: Measurement, evidence: Evidence, progress: str) -> None:
    still_open = Measurement.objects.filter(pk=measurement.pk, state__in=OPEN_STATES)
    if still_open.update(progress=progress, document=_dump_without_recommendation(evidence)):
        event_log.record("measurement.progressed", measurement.pk, steps=len(evidence.steps))


def _end(measurement: Measurement, to: MeasurementState, actor: User | None = None, **fields: Any) -> bool:
    data: dict[str, Any] = _build_event_data(measurement) | {"recommended_limit": fields.get("recommended_limit")}
    ended = MEASUREMENT.move(measurement, to, fields=fields | {"finished_at": Now()}, actor=actor, **data)
    reservations.end(measurement.reservation, to)
    broker.NotifyBroker(list_key=reservations.get_task_queue_name(measurement.reservation_id)).purge_queue()
    measurement.refresh_from_db()
    return ended


@transaction.atomic
def conclude(measurement: Measurement, evidence: Evidence, inconclusive_reason: str = "") -> None:
    limit = evidence.recommendation.per_host if evidence.recommendation and not inconclusive_reason else None
    to = MeasurementState.INCONCLUSIVE if inconclusive_reason else MeasurementState.CONCLUSIVE
    document = _dump_without_recommendation(evidence) if inconclusive_reason else evidence.model_dump(mode="json")
    _end(measurement, to, progress=inconclusive_reason, document=document, recommended_limit=limit)


@transaction.atomic
def interrupt(measurement: Measurement, why: str) -> None:
    """End the measurement as inconclusive, and record on its reservation that it was interrupted."""
    reservations.end(measurement.reservation, "cut_off")
    _end(measurement, MeasurementState.INCONCLUSIVE, progress=why)


def can_cancel(user: User, measurement: Measurement) -> bool:
    return permissions.can_run_trials(user, measurement.workload_class)


@transaction.atomic
def cancel(actor: User, measurement: Measurement) -> None:
    message = "Only its class's owner, an operator or an admin can cancel it."
    permissions.require(can_cancel(actor, measurement), message)
    ended = _end(measurement, MeasurementState.CANCELLED, actor, progress=f"{actor} cancelled it.")
    if not ended and measurement.state != MeasurementState.CANCELLED:
        raise Conflict(f"The measurement has ended already, as {measurement.state}.")


def end_abandoned_measurements() -> None:
    """End the open measurements whose reservations have ended."""
    for measurement in Measurement.objects.filter(state__in=OPEN_STATES, reservation__state=ReservationState.ENDED):
        interrupt(measurement, "It was cut off: its host was stopped, or its process was lost.")

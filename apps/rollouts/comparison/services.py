"""Start, cancel and conclude comparisons. A host runs one at a time, and the others are queued."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now

from apps.capacity import conditions
from apps.capacity.measurement import services as measurement_services
from apps.core.db import advisory_locks
from apps.core.errors import ConfirmationRequired, Conflict, NoEligibleHost, Refusal
from apps.core.events import event_log
from apps.fleet import hosts
from apps.fleet.models import Host, Reservation, ReservationState
from apps.jobs.trials import reservations
from apps.jobs.trials import services as trials
from apps.jobs.trials.services import TrialWorkload
from apps.policies import permissions
from apps.policies.models import Region, Release, WorkloadClass
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.comparison import confidence_intervals, verdicts
from apps.rollouts.evidence import Findings, Tolerances, Verdict
from apps.rollouts.models import COMPARISON, OPEN_STATES, Comparison, ComparisonState
from apps.rollouts.releases import active_release
from apps.rollouts.releases.active_release import ClassRegion
from apps.runner.djangoq import broker

QUICK_TIMEOUT_S = 120
TIMEOUT_S = 600


@dataclass(frozen=True)
class PlannedComparison:
    workload: TrialWorkload
    baseline: Release
    host: Host
    baseline_host: Host


@dataclass
class ComparisonProposal:
    planned: list[PlannedComparison] = field(default_factory=list)
    skipped: dict[ClassRegion, Refusal] = field(default_factory=dict)
    """The classes that cannot be compared now. They count as inconclusive."""
    notices: list[str] = field(default_factory=list)


def get_tolerances(workload_class: WorkloadClass) -> Tolerances:
    return Tolerances(
        throughput=workload_class.tolerance_throughput,
        p95=workload_class.tolerance_p95,
        memory=workload_class.tolerance_memory,
        completion=max(verdicts.MIN_COMPLETION_TOLERANCE, round(1 - workload_class.objective_success_rate, 6)),
    )


def get_affected_class_regions(
    release: Release, workload_class: WorkloadClass | None, region: Region | None
) -> list[ClassRegion]:
    chosen = active_release.require_class_regions(workload_class, region)
    if not (affected := [scope for scope in chosen if scope.get_active_release() != release]):
        raise Conflict(f"The release “{release}” is active already for {', '.join(map(str, chosen))}.")
    return affected


def propose(
    actor: User,
    release: Release,
    workload_class: WorkloadClass | None = None,
    region: Region | None = None,
    *,
    quick: bool = False,
) -> ComparisonProposal:
    """Plan comparisons without starting them: by default, on each host shape for every class not on the release."""
    proposal = ComparisonProposal()
    for scope in get_affected_class_regions(release, workload_class, region):
        try:
            message = f"Only its owner, an operator or an admin can compare releases for {scope.workload_class}."
            permissions.require(permissions.can_run_trials(actor, scope.workload_class), message)
            proposal.planned += _plan(scope, release)
        except Refusal as refusal:
            proposal.skipped[scope] = refusal
    if not proposal.planned:
        raise next(iter(proposal.skipped.values()))
    plans = proposal.planned
    reserved = list(dict.fromkeys(host for plan in plans for host in (plan.host, plan.baseline_host)))
    duration = f"up to {(QUICK_TIMEOUT_S if quick else TIMEOUT_S) // 60} minutes"
    duration += f" for each of {len(plans)} comparisons" if len(plans) > 1 else ""
    notices = measurement_services.build_notices(reserved, [plan.workload for plan in plans], duration)
    proposal.notices = list(dict.fromkeys(notices))
    return proposal


def _plan(scope: ClassRegion, release: Release) -> list[PlannedComparison]:
    """Plan a comparison for each host shape, preferring one host that has both releases and few dependent classes."""
    workload, baseline = trials.build_workload(scope.workload_class, scope.region), scope.get_active_release()
    if other := Comparison.objects.filter(**scope.lookup, release=release, state__in=OPEN_STATES).first():
        raise Conflict(f"{other} is comparing the same, and has not ended.")
    live_hosts = hosts.live().filter(pk__in=[host.pk for host in workload.hosts])
    by_shape = defaultdict(list)
    for host in live_hosts.prefetch_related("releases").order_by("name"):
        by_shape[host.shape].append(host)
    plans = []
    for same_shape in by_shape.values():
        same_shape.sort(key=lambda host: len(reservations.get_dependent_classes(host)))
        with_candidate = [host for host in same_shape if release in host.releases.all()]
        with_baseline = [host for host in same_shape if baseline in host.releases.all()]
        both = [host for host in with_candidate if host in with_baseline]
        if with_candidate and with_baseline:
            plans.append(PlannedComparison(workload, baseline, (both or with_candidate)[0], (both or with_baseline)[0]))
    if not plans:
        raise NoEligibleHost(
            f"Comparing for {scope} takes a ready host that holds both {release} and {baseline}, or two of one shape. "
            f"`loadline release add {release} BROWSER_PATH` gives a host the candidate."
        )
    return plans


@transaction.atomic
def start(
    actor: User,
    release: Release,
    workload_class: WorkloadClass | None = None,
    region: Region | None = None,
    *,
    quick: bool = False,
    confirmed: bool,
) -> tuple[list[Comparison], dict[ClassRegion, Refusal]]:
    """Queue the planned comparisons. Return them, and the classes that were skipped."""
    advisory_locks.acquire("reservations")
    proposal = propose(actor, release, workload_class, region, quick=quick)
    if not confirmed:
        raise ConfirmationRequired(" ".join([*proposal.notices, "This needs confirmation."]))
    started = []
    for planned in proposal.planned:
        comparison = Comparison.objects.create(
            workload_class=planned.workload.workload_class,
            region=planned.workload.region,
            release=release,
            baseline=planned.baseline,
            actor=actor,
            host=planned.host,
            baseline_host=planned.baseline_host,
            quick=quick,
            shape=planned.host.shape,
            os_image=planned.host.os_image,
            conditions=conditions.get_current_conditions(planned.workload.workload_class, planned.workload.region),
            progress="Waiting for the host.",
            document=Findings(tolerances=get_tolerances(planned.workload.workload_class)).model_dump(mode="json"),
        )
        event_log.record("comparison.waiting", comparison.pk, actor=actor, **comparison.event_data)
        _start_if_hosts_free(comparison)
        started.append(comparison)
    return started, proposal.skipped


def get_overall_verdict(compared: list[Comparison], skipped: dict[ClassRegion, Refusal]) -> Verdict:
    states = [row.state if row.state in list(Verdict) else Verdict.INCONCLUSIVE for row in compared]
    return confidence_intervals.get_worst_verdict([*map(Verdict, states), *[Verdict.INCONCLUSIVE] * len(skipped)])


def get_timeout_s(comparison: Comparison) -> int:
    return QUICK_TIMEOUT_S if comparison.quick else TIMEOUT_S


def _start_if_hosts_free(comparison: Comparison) -> None:
    """Reserve the comparison's hosts, if they are free, and send its tasks. The caller holds the reservations lock."""
    wanted = {comparison.host, comparison.baseline_host}
    if gone := wanted - set(hosts.live()):
        abort(comparison, f"The host {gone.pop()} was not ready when its turn came.")
        return
    if reservations.live().filter(host__in=wanted).exists():
        return
    purpose = f"a comparison of {comparison.workload_class}"

    def reserve(host: Host, task: str) -> Reservation:
        reservation = reservations.reserve(comparison.actor, host, comparison.release, purpose, QUICK_TIMEOUT_S)
        queue = reservations.get_task_queue_name(reservation.pk)
        broker.enqueue_task(queue, f"apps.rollouts.tasks.{task}", comparison.pk)
        return reservation

    candidate = reserve(comparison.host, "run_on_host")
    baseline = reserve(comparison.baseline_host, "run_on_baseline_host") if len(wanted) > 1 else candidate
    Comparison.objects.filter(pk=comparison.pk).update(reservation=candidate, baseline_reservation=baseline)
    comparison.refresh_from_db()


def advance_queue() -> None:
    """Abort the comparisons whose reservations have ended, and start those whose hosts are now free."""
    unfinished = Comparison.objects.filter(state__in=OPEN_STATES)
    ended = Q(reservation__state=ReservationState.ENDED) | Q(baseline_reservation__state=ReservationState.ENDED)
    if not unfinished.filter(ended | Q(reservation=None)).exists():
        return
    with transaction.atomic():
        advisory_locks.acquire("reservations")
        for comparison in unfinished.filter(ended):
            abort(comparison, "It was cut off: its host was stopped, or its process was lost.")
        for comparison in unfinished.filter(reservation=None).order_by("pk"):
            _start_if_hosts_free(comparison)


def mark_running(comparison: Comparison) -> None:
    COMPARISON.move(comparison, ComparisonState.RUNNING, fields={"started_at": Now()}, **comparison.event_data)
    comparison.refresh_from_db()


@transaction.atomic
def report_progress(comparison: Comparison, progress: str, findings: Findings | None = None) -> None:
    document = {"document": findings.model_dump(mode="json")} if findings else {}
    if Comparison.objects.filter(pk=comparison.pk, state__in=OPEN_STATES).update(progress=progress, **document):
        event_log.record("comparison.progressed", comparison.pk)


def _end(comparison: Comparison, to: ComparisonState, why: str, actor: User | None = None, **fields: Any) -> bool:
    fields |= {"progress": why, "finished_at": Now()}
    ended = COMPARISON.move(comparison, to, fields=fields, actor=actor, **comparison.event_data)
    comparison.refresh_from_db()
    for reservation in filter(None, (comparison.reservation, comparison.baseline_reservation)):
        reservations.end(reservation, to)
        broker.NotifyBroker(list_key=reservations.get_task_queue_name(reservation.pk)).purge_queue()
    return ended


@transaction.atomic
def conclude(comparison: Comparison, verdict: Verdict, why: str, findings: Findings | None = None) -> None:
    document = {"document": findings.model_dump(mode="json")} if findings else {}
    _end(comparison, ComparisonState(verdict), why, None, **document)


@transaction.atomic
def abort(comparison: Comparison, why: str) -> None:
    """End a comparison as inconclusive, recording that it did not run to completion."""
    for reservation in filter(None, (comparison.reservation, comparison.baseline_reservation)):
        reservations.end(reservation, "cut_off")
    _end(comparison, ComparisonState.INCONCLUSIVE, why)


@transaction.atomic
def cancel(actor: User, comparison: Comparison) -> None:
    rollout_permissions.require_can_cancel(actor, comparison)
    advisory_locks.acquire("reservations")  # otherwise it could reserve its hosts just after their release
    ended = _end(comparison, ComparisonState.CANCELLED, f"{actor} cancelled it.", actor)
    if not ended and comparison.state != ComparisonState.CANCELLED:
        raise Conflict(f"The comparison has ended already, as {comparison.state}.")

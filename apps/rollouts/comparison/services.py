"""Start, cancel and conclude comparisons. A host runs one at a time, and the others are queued."""

from collections import defaultdict
from collections.abc import Iterator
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
from apps.fleet.models import Host, ReservationState
from apps.jobs.trials import reservations
from apps.jobs.trials import services as trials
from apps.jobs.trials.services import TrialWorkload
from apps.policies import permissions
from apps.policies.models import Region, Release, WorkloadClass
from apps.rollouts.comparison import confidence_intervals, verdicts
from apps.rollouts.comparison.confidence_intervals import Verdict
from apps.rollouts.evidence import Findings, Tolerances
from apps.rollouts.models import COMPARISON, OPEN_STATES, Comparison, ComparisonState
from apps.rollouts.releases import active_release
from apps.rollouts.releases.active_release import ClassRegion
from apps.runner.djangoq import broker

QUICK_TIMEOUT_S = 120
TIMEOUT_S = 600
_TASK_PREFIX = "apps.rollouts.tasks."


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
    if not (affected := [place for place in chosen if place.get_active_release() != release]):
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
    for place in get_affected_class_regions(release, workload_class, region):
        try:
            message = f"Only its owner, an operator or an admin can compare releases for {place.workload_class}."
            permissions.require(permissions.can_run_trials(actor, place.workload_class), message)
            proposal.planned += list(_plan(place, release))
        except Refusal as refusal:
            proposal.skipped[place] = refusal
    if not proposal.planned:
        raise next(iter(proposal.skipped.values()))
    reserved = list(
        dict.fromkeys(host for planned in proposal.planned for host in (planned.host, planned.baseline_host))
    )
    lasting = f"up to {(QUICK_TIMEOUT_S if quick else TIMEOUT_S) // 60} minutes"
    lasting += f" for each of {len(proposal.planned)} comparisons" if len(proposal.planned) > 1 else ""
    proposal.notices = list(
        dict.fromkeys(
            measurement_services.build_notices(reserved, [planned.workload for planned in proposal.planned], lasting)
        )
    )
    return proposal


def _plan(place: ClassRegion, release: Release) -> Iterator[PlannedComparison]:
    workload, baseline = trials.build_workload(place.workload_class, place.region), place.get_active_release()
    same = {"release": release, "state__in": OPEN_STATES}
    if other := Comparison.objects.filter(**place.lookup, **same).first():
        raise Conflict(f"{other} is comparing the same, and has not ended.")
    by_shape = defaultdict(list)
    for host in (
        hosts.live().filter(pk__in=[host.pk for host in workload.hosts]).prefetch_related("releases").order_by("name")
    ):
        by_shape[host.shape].append(host)
    has_hosts = False
    for same_shape in by_shape.values():
        same_shape.sort(key=lambda host: len(reservations.get_dependent_classes(host)))
        with_candidate, with_baseline = (
            [host for host in same_shape if build in host.releases.all()] for build in (release, baseline)
        )
        both = [host for host in with_candidate if host in with_baseline]
        if with_candidate and with_baseline:
            has_hosts = True
            yield PlannedComparison(workload, baseline, (both or with_candidate)[0], (both or with_baseline)[0])
    if not has_hosts:
        raise NoEligibleHost(
            f"Comparing for {place} takes a ready host that holds both {release} and {baseline}, or two of one shape. "
            f"`loadline release add {release} BROWSER_PATH` gives a host the candidate."
        )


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
        event_log.record("comparison.waiting", comparison.pk, actor=actor, wake=False, **comparison.event_data)
        _start_if_hosts_free(comparison)
        started.append(comparison)
    return started, proposal.skipped


def get_overall_verdict(compared: list[Comparison], skipped: dict[ClassRegion, Refusal]) -> Verdict:
    verdicts = [
        Verdict(comparison.state) if comparison.state in list(Verdict) else Verdict.INCONCLUSIVE
        for comparison in compared
    ]
    return confidence_intervals.get_worst_verdict(verdicts + [Verdict.INCONCLUSIVE] * len(skipped))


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
    reserved = {
        host: reservations.reserve(comparison.actor, host, comparison.release, purpose, QUICK_TIMEOUT_S)
        for host in wanted
    }
    Comparison.objects.filter(pk=comparison.pk).update(
        reservation=reserved[comparison.host], baseline_reservation=reserved[comparison.baseline_host]
    )
    broker.enqueue_task(
        reservations.get_task_queue_name(reserved[comparison.host].pk), f"{_TASK_PREFIX}run_on_host", comparison.pk
    )
    if len(wanted) > 1:
        broker.enqueue_task(
            reservations.get_task_queue_name(reserved[comparison.baseline_host].pk),
            f"{_TASK_PREFIX}run_on_baseline_host",
            comparison.pk,
        )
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
    COMPARISON.move(
        comparison,
        ComparisonState.RUNNING,
        fields={"started_at": Now()},
        actor=None,
        wake=False,
        **comparison.event_data,
    )
    comparison.refresh_from_db()


@transaction.atomic
def report_progress(comparison: Comparison, progress: str, findings: Findings | None = None) -> None:
    document = {"document": findings.model_dump(mode="json")} if findings else {}
    if Comparison.objects.filter(pk=comparison.pk, state__in=OPEN_STATES).update(progress=progress, **document):
        event_log.record("comparison.progressed", comparison.pk)


def _end(comparison: Comparison, to: ComparisonState, why: str, actor: User | None = None, **fields: Any) -> bool:
    fields |= {"progress": why, "finished_at": Now()}
    ended = COMPARISON.move(comparison, to, fields=fields, actor=actor, wake=False, **comparison.event_data)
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


def can_cancel(user: User, comparison: Comparison) -> bool:
    return permissions.can_run_trials(user, comparison.workload_class)


def require_can_cancel(user: User, comparison: Comparison) -> None:
    permissions.require(can_cancel(user, comparison), "Only its class's owner, an operator or an admin can cancel it.")


@transaction.atomic
def cancel(actor: User, comparison: Comparison) -> None:
    require_can_cancel(actor, comparison)
    advisory_locks.acquire("reservations")  # otherwise it could reserve its hosts just after their release
    ended = _end(comparison, ComparisonState.CANCELLED, f"{actor} cancelled it.", actor)
    if not ended and comparison.state != ComparisonState.CANCELLED:
        raise Conflict(f"The comparison has ended already, as {comparison.state}.")

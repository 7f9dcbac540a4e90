"""Confirming that classes which share a host keep their objectives together, in their real proportions."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from django.db.models import Count
from django.db.models.functions import Now

from apps.capacity.evidence import Evidence, Objectives, Recommendation
from apps.capacity.loadtest.aborts import Inconclusive
from apps.capacity.loadtest.harness import TrialHarness
from apps.capacity.loadtest.load_generator import ArrivalStream, LoadGenerator
from apps.capacity.measurement import analysis, procedure
from apps.capacity.measurement.durations import Durations
from apps.capacity.measurement.procedure import ProgressCallback
from apps.fleet.limits import EffectiveLimit
from apps.jobs.models import Attempt
from apps.jobs.trials.services import TrialWorkload
from apps.policies.models import Region, Release, WorkloadClass

RECENT_PERIOD = timedelta(days=7)


def get_objectives(workload_class: WorkloadClass) -> Objectives:
    return Objectives(p95_s=workload_class.objective_p95_s, success_rate=workload_class.objective_success_rate)


def compute_job_shares(classes: Sequence[WorkloadClass], region: Region) -> dict[str, float]:
    """By their jobs of the last week; by their weights, unless each has had some."""
    recent = Attempt.objects.filter(counts_for__in=classes, host__region=region, started_at__gt=Now() - RECENT_PERIOD)
    counts = dict(recent.order_by().values_list("counts_for").annotate(Count("pk")))
    parts = {it.name: counts[it.pk] if len(counts) == len(classes) else it.weight for it in classes}
    return {name: part / sum(parts.values()) for name, part in parts.items()}


def compute_arrival_rates(shares: Mapping[str, float], alone: Mapping[str, Recommendation]) -> dict[str, float]:
    """What fills one host by fractions, with no class above the rate that it was confirmed at."""
    of_host = sum(share * it.per_host / (it.confirmed_rate * it.carried) for share, it in _pairs(shares, alone))
    total = min(1 / of_host, *(it.confirmed_rate / share for share, it in _pairs(shares, alone)))
    return {name: total * share for name, share in shares.items()}


def _pairs(shares: Mapping[str, float], alone: Mapping[str, Recommendation]) -> list[tuple[float, Recommendation]]:
    return [(share, alone[name]) for name, share in shares.items()]


def confirm_together(
    rig: TrialHarness,
    classes: Mapping[TrialWorkload, Recommendation],
    shares: Mapping[str, float],
    release: Release,
    pace: Durations,
    evidence: Evidence,
    tell: ProgressCallback,
) -> None:
    offered = compute_arrival_rates(shares, {what.workload_class.name: it for what, it in classes.items()})
    slowest_s = max(it.p95_s for it in classes.values())
    streams = [
        ArrivalStream(
            what,
            EffectiveLimit(it.per_host, it.per_group, it.carried),
            offered[what.workload_class.name],
            procedure.get_start_deadline_s(slowest_s),
            get_objectives(what.workload_class),
        )
        for what, it in classes.items()
    ]
    loads = LoadGenerator(rig, release, evidence.margin_share * evidence.memory_bytes)
    seconds = 3 * max(pace.fixed_rate_s, pace.fixed_rate_cycles * slowest_s)
    seconds = min(seconds, max(slowest_s, rig.longest_s - rig.elapsed_s - 3 * slowest_s - 15))
    if pace.left_out:
        evidence.left_out.append(f"The load lasted {seconds:.0f} s, so p99 and rare failures rest on few jobs.")
    rig.expected_s = seconds + 2 * slowest_s + 10
    tell("Offering " + ", ".join(f"{rate:.2f} jobs/s of {name}" for name, rate in offered.items()) + ".")
    steps = loads.run_fixed_rate(streams, seconds)
    evidence.together = {it.what.workload_class.name: step for it, step in zip(streams, steps, strict=True)}
    if missed := [f"{name} {analysis.describe_miss(it.missed)}" for name, it in evidence.together.items() if it.missed]:
        raise Inconclusive(f"The classes do not hold together: {'; '.join(missed)}.")

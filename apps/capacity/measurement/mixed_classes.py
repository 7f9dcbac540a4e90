"""Confirm that classes which share a host meet their objectives together, in their real proportions."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from django.db.models import Count
from django.db.models.functions import Now

from apps.capacity.evidence import Evidence, Objectives, Recommendation
from apps.capacity.loadtest.aborts import Inconclusive
from apps.capacity.loadtest.harness import TrialHarness
from apps.capacity.loadtest.load_generator import ArrivalStream, LoadGenerator
from apps.capacity.loadtest.solo_run import run_alone
from apps.capacity.measurement import analysis, procedure
from apps.capacity.measurement.durations import Durations
from apps.capacity.measurement.procedure import ProgressCallback
from apps.fleet.limits import EffectiveLimit
from apps.jobs.models import Attempt
from apps.jobs.trials import settling
from apps.jobs.trials.services import TrialWorkload
from apps.policies.models import Region, Release, WorkloadClass

RECENT_PERIOD = timedelta(days=7)


def get_objectives(workload_class: WorkloadClass) -> Objectives:
    return Objectives(p95_s=workload_class.objective_p95_s, success_rate=workload_class.objective_success_rate)


def compute_job_shares(classes: Sequence[WorkloadClass], region: Region) -> dict[str, float]:
    """Return each class's share of last week's jobs. If any class had none, use their weights."""
    recent = Attempt.objects.filter(counts_for__in=classes, host__region=region, started_at__gt=Now() - RECENT_PERIOD)
    counts = dict(recent.order_by().values_list("counts_for").annotate(Count("pk")))
    parts = {member.name: counts[member.pk] if len(counts) == len(classes) else member.weight for member in classes}
    return {name: part / sum(parts.values()) for name, part in parts.items()}


def compute_arrival_rates(shares: Mapping[str, float], alone: Mapping[str, Recommendation]) -> dict[str, float]:
    """Return the arrival rates that together fill one host, with no class above its confirmed rate."""
    pairs = [(share, alone[name]) for name, share in shares.items()]
    host_seconds = sum(share * result.per_host / (result.confirmed_rate * result.carried) for share, result in pairs)
    total = min(1 / host_seconds, *(result.confirmed_rate / share for share, result in pairs))
    return {name: total * share for name, share in shares.items()}


def confirm_together(
    harness: TrialHarness,
    classes: Mapping[TrialWorkload, Recommendation],
    shares: Mapping[str, float],
    release: Release,
    durations: Durations,
    evidence: Evidence,
    report_progress: ProgressCallback,
) -> None:
    alone = {trial.workload_class.name: measured for trial, measured in classes.items()}
    offered = compute_arrival_rates(shares, alone)
    slowest_s = max(measured.p95_s for measured in classes.values())
    streams = [
        ArrivalStream(
            trial,
            EffectiveLimit(measured.per_host, measured.per_group, measured.carried),
            offered[trial.workload_class.name],
            procedure.get_start_deadline_s(slowest_s),
            get_objectives(trial.workload_class),
        )
        for trial, measured in classes.items()
    ]
    generator = LoadGenerator(harness, release, evidence.margin_share * evidence.memory_bytes)
    for trial in classes:
        report_progress(f"Running the job of {trial.workload_class} alone.")
        if not run_alone(harness, generator, trial).settles:
            evidence.notes.append(settling.describe_never_settles(trial.workload_class.name))
    seconds = 3 * durations.get_fixed_rate_s(slowest_s)
    seconds = min(seconds, max(slowest_s, harness.longest_s - harness.elapsed_s - 3 * slowest_s - 15))
    if durations.left_out:
        evidence.left_out.append(f"The load lasted {seconds:.0f} s, so p99 and rare failures rest on few jobs.")
    harness.expected_s = harness.elapsed_s + seconds + 2 * slowest_s + 10
    report_progress("Offering " + ", ".join(f"{rate:.2f} jobs/s of {name}" for name, rate in offered.items()) + ".")
    steps = generator.run_fixed_rate(streams, seconds)
    evidence.together = {stream.trial.workload_class.name: step for stream, step in zip(streams, steps, strict=True)}
    misses = {name: step.missed for name, step in evidence.together.items()}
    if missed := [f"{name} {analysis.describe_miss(miss)}" for name, miss in misses.items() if miss]:
        raise Inconclusive(f"The classes do not hold together: {'; '.join(missed)}.")

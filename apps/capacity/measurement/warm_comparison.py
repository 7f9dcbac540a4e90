"""Measure what warm contexts would gain for a class that does not use them. The result supports no limit."""

from dataclasses import replace

from apps.capacity.evidence import Evidence, Step, WarmComparison
from apps.capacity.loadtest.aborts import Inconclusive
from apps.capacity.loadtest.harness import TrialHarness
from apps.capacity.loadtest.load_generator import LoadGenerator
from apps.capacity.loadtest.step_statistics import require_no_policy_failures
from apps.capacity.measurement.durations import Durations
from apps.capacity.measurement.procedure import ProgressCallback
from apps.fleet.limits import EffectiveLimit
from apps.jobs.trials.services import TrialWorkload
from apps.jobspec.attempt import ReuseLimits
from apps.policies.models import WARM_POLICY, Boundary, IsolationPolicy, Release, WorkloadClass

_OMITTED = "Warm contexts were not compared."


def find_obstacle(workload_class: WorkloadClass) -> str | None:
    """Return why warm contexts cannot be compared for the class, or None if they can."""
    policy = workload_class.isolation
    if policy.reuse:
        return f"The class {workload_class} uses warm contexts already, so its measurement shows them."
    if policy.boundary != Boundary.CONTEXT:
        return (
            f"The class {workload_class} has the `{policy.boundary}` boundary, and even its trial jobs never share a "
            "browser. Measure a class with the `context` boundary and the same representative job."
        )
    return None


def compare(
    harness: TrialHarness,
    trial: TrialWorkload,
    release: Release,
    durations: Durations,
    evidence: Evidence,
    report_progress: ProgressCallback,
) -> None:
    """Run one step with fresh contexts and one with warm ones. A failure is noted, and changes nothing else."""
    if (chosen := _choose_step(evidence)) is None:
        evidence.left_out.append(f"{_OMITTED} No step met the objectives.")
        return
    policy = IsolationPolicy.objects.filter(name=WARM_POLICY).first()
    warm_trial = replace(trial, trial_reuse=(policy and policy.reuse_limits) or ReuseLimits())
    if trial in harness.never_settling:
        harness.never_settling.add(warm_trial)
    generator = LoadGenerator(harness, release, evidence.margin_share * evidence.memory_bytes)
    allowed = EffectiveLimit(chosen.concurrency, chosen.per_group, chosen.concurrency)

    def run_step(workload: TrialWorkload, kind: str) -> Step:
        report_progress(f"Running {chosen.concurrency} at once in {kind} contexts, for comparison.")
        harness.set_trial_limits(release, {})  # both steps start in new browsers, so that their memory is comparable
        step = generator.run_saturated(workload, allowed, chosen.mean_s(), durations.step, evidence.objectives)
        return require_no_policy_failures(step)

    harness.expected_s = harness.elapsed_s + 2 * durations.step.estimate_s(chosen.slot_cycle_s)
    harness.longest_s += durations.warm_comparison_s
    try:
        harness.drain_jobs()  # a measurement that ran out of time may have left some
        evidence.warm_comparison = WarmComparison(fresh=run_step(trial, "fresh"), warm=run_step(warm_trial, "warm"))
    except Inconclusive as reason:
        evidence.left_out.append(f"{_OMITTED} {reason}")


def _choose_step(evidence: Evidence) -> Step | None:
    """Return the step at the recommended limit, or without one the fastest step that met the objectives."""
    if recommended := evidence.recommendation:
        by_layout = {(step.concurrency, step.per_group): step for step in (*evidence.layouts, *evidence.steps)}
        return by_layout[recommended.per_host, recommended.per_group]
    return max((step for step in evidence.steps if not step.missed), key=lambda step: step.jobs_per_s, default=None)

"""The django-q2 tasks that run a comparison. With two hosts, each runs one task and they alternate blocks."""

import math
import statistics
import time
from collections.abc import Collection
from functools import partial

from apps.capacity.evidence import LOST_MARGINS, compute_margin_share
from apps.capacity.loadtest.aborts import OVERHEAD_S, BrowserLaunchFailed, Interrupted, JobExceedsMargin, record_abort
from apps.capacity.loadtest.harness import TrialHarness
from apps.capacity.loadtest.load_generator import LoadGenerator, ObservationPeriod
from apps.capacity.loadtest.solo_run import run_alone
from apps.capacity.measurement import mixed_classes
from apps.fleet import limits_in_force
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Reservation, ReservationState
from apps.jobs.trials import services as trials
from apps.jobs.trials import settling
from apps.jobs.warning_codes import NOT_SETTLED
from apps.rollouts.comparison import output_samples, output_verdict, services, verdicts
from apps.rollouts.comparison.confidence_intervals import CHECKPOINTS
from apps.rollouts.evidence import Block, Findings, Side, Verdict
from apps.rollouts.models import Comparison, ComparisonState

BLOCK_PERIOD = ObservationPeriod(3, 3, min_cycles=1, max_cycles=1)
_USUAL_OTHER_CPU = _MAX_EXTRA_OTHER_CPU = 0.12
"""Shares of the CPU: what the database uses on a single machine, and how much more than that invalidates a block."""


class CandidateFailed(Exception):
    """The candidate failed outright, so it is blocked without waiting for confidence intervals."""


def run_on_host(comparison_id: int) -> None:
    comparison = Comparison.objects.get(pk=comparison_id)
    is_alone = comparison.host_id == comparison.baseline_host_id
    _run(comparison, comparison.reservation, list(Side) if is_alone else [Side.CANDIDATE])


def run_on_baseline_host(comparison_id: int) -> None:
    comparison = Comparison.objects.get(pk=comparison_id)
    _run(comparison, comparison.baseline_reservation, [Side.BASELINE])


def _run(comparison: Comparison, reservation: Reservation | None, sides: Collection[Side]) -> None:
    assert reservation is not None
    inconclusive = partial(services.conclude, comparison, Verdict.INCONCLUSIVE)
    with record_abort(comparison, on_inconclusive=inconclusive, on_interrupted=partial(services.abort, comparison)):
        try:
            ComparisonRunner(comparison, TrialHarness(reservation, services.QUICK_TIMEOUT_S), sides).run()
        except CandidateFailed as reason:
            services.conclude(comparison, Verdict.BLOCKED, str(reason))


class ComparisonRunner:
    """Runs this host's blocks of a comparison until there is a verdict."""

    def __init__(self, comparison: Comparison, harness: TrialHarness, sides: Collection[Side]) -> None:
        self._comparison, self._harness, self._sides = comparison, harness, sides
        self._workload = trials.build_workload(comparison.workload_class, comparison.region)
        self._started_at = 0.0

    def run(self) -> None:
        comparison, harness = self._comparison, self._harness
        harness.acquire_host(services.get_timeout_s(comparison), partial(services.report_progress, comparison))
        harness.longest_s = math.inf  # no timeout while waiting for the other host
        both = Reservation.objects.filter(pk__in=[comparison.reservation_id, comparison.baseline_reservation_id])
        while both.exclude(state=ReservationState.HELD).exists():
            harness.tick()
        services.mark_running(comparison)
        self._started_at = time.monotonic()
        harness.longest_s = harness.elapsed_s + services.get_timeout_s(comparison) - OVERHEAD_S / 2
        while comparison.state == ComparisonState.RUNNING:
            findings = comparison.findings
            if (side := verdicts.get_side(len(findings.blocks))) in self._sides:
                block = self._run_block(side, findings)
                if self._needs_rerun(block, findings):
                    block = self._run_block(side, findings)
                if block.step.missed in LOST_MARGINS:
                    resource = LOST_MARGINS[block.step.missed]
                    lost = f"Twice, at {block.step.concurrency} at once, the {side} used up the margin of {resource}."
                    raise CandidateFailed(lost) if side == Side.CANDIDATE else Interrupted(lost)
                findings.blocks.append(block)
                self._conclude_or_report_progress(findings)
            else:
                harness.tick(0.2)
            comparison.refresh_from_db(fields=["state", "document"])

    @staticmethod
    def _needs_rerun(block: Block, findings: Findings) -> bool:
        """Return true if the host was disturbed or lost a margin. Speed is ignored, to favour neither side."""
        usage = block.step.usage
        usual = statistics.median([other.step.usage.cpu_of_others for other in findings.blocks] or [_USUAL_OTHER_CPU])
        is_disturbed = usage.cpu > 0.85 and usage.cpu_of_others > usual + _MAX_EXTRA_OTHER_CPU
        return is_disturbed or block.step.missed in LOST_MARGINS

    def _require_one_job(self, loads: LoadGenerator) -> None:
        """Block a candidate that cannot complete one job. Blocks of timeouts would take many minutes to show it."""
        codes: list[str] = []
        while len(codes) < 2 and not (run := loads.run_one_job(self._workload)).succeeded:
            codes.append(run.error_code)
        if len(codes) == 2 and run.error_kind in ("application", "timeout", "infrastructure"):
            message = f"The job completes on the baseline, and failed twice on the candidate, as {codes[-1]}."
            if run.failed_to_settle:
                message += " Its page settles when it runs alone on the baseline, and did not on the candidate."
            raise CandidateFailed(message)

    def _get_limit(self, findings: Findings) -> EffectiveLimit:
        """Return the class's current limit, capped by its route and by its number of identities."""
        if not findings.concurrency:
            host, workload = self._comparison.baseline_host, self._workload
            limit = limits_in_force.load(host.region_id).get_configured_limit(host, workload.workload_class.pk)
            caps = (limit.per_host, limit.ceiling, workload.route.max_jobs, len(workload.identities))
            findings.concurrency = min(filter(None, caps))
            is_shared = workload.workload_class.pool
            findings.per_group = min(findings.concurrency, limit.per_group) if is_shared else 1
        return EffectiveLimit(findings.concurrency, findings.per_group, findings.concurrency)

    def _run_block(self, side: Side, findings: Findings) -> Block:
        """Run one block in a fresh browser, so that the intervals include the variation between launches."""
        comparison, harness, workload = self._comparison, self._harness, self._workload
        is_candidate = side == Side.CANDIDATE
        release, allowed = comparison.release if is_candidate else comparison.baseline, self._get_limit(findings)
        margin_bytes = compute_margin_share(harness.host.emergency_memory) * harness.host.memory_bytes
        loads = LoadGenerator(harness, release, margin_bytes)
        try:
            if not findings.blocks and findings.settles_alone is None:  # the first block is the baseline's
                findings.settles_alone = run_alone(harness, loads, workload).settles
            if findings.settles_alone is False:  # with two hosts, only the baseline's harness has been told
                harness.never_settling.add(workload)
            if len(findings.blocks) == 1:
                self._require_one_job(loads)
            harness.set_trial_limits(release, {})
            groups = harness.set_trial_limits(release, {workload: allowed})
        except (BrowserLaunchFailed, JobExceedsMargin) as reason:
            raise (CandidateFailed(str(reason)) if is_candidate else reason) from None
        earlier = [block.step.mean_s() for block in findings.blocks if block.side == Side.BASELINE]
        objectives = mixed_classes.get_objectives(workload.workload_class)
        step = loads.run_saturated(workload, allowed, earlier[-1] if earlier else 0.5, BLOCK_PERIOD, objectives)
        if step.missed not in LOST_MARGINS and (step.failures.get("policy") or not (is_candidate or step.completed)):
            message = f"The representative job failed on the {side}, as {', '.join(sorted(step.error_codes))}."
            if unsettled := step.error_codes.get(NOT_SETTLED):
                message += f" {settling.describe_failures(unsettled)}"
            raise Interrupted(message)
        if findings.output is None:
            collect = partial(output_samples.collect_samples, comparison, side, harness.reservation)
            harness.run_while_renewing(lambda: collect(settles_alone=bool(findings.settles_alone)))
        harness.delete_trial_jobs()
        harness.set_trial_limits(release, {})
        launches = [group.ready_at - group.started_at for group in groups if group.ready_at and group.started_at]
        return Block(side=side, launch_s=round(min(launches).total_seconds(), 3), step=step)

    def _conclude_or_report_progress(self, findings: Findings) -> None:
        """Look for a verdict, but only at checkpoints and on timeout: each look raises the risk of a false pass."""
        comparison, harness, block_count = self._comparison, self._harness, len(findings.blocks)
        pairs, is_mid_pair = divmod(block_count, 2)
        elapsed_s = time.monotonic() - self._started_at
        next_pair_s = 1.25 * elapsed_s / max(1, pairs)
        is_last = elapsed_s + next_pair_s > services.get_timeout_s(comparison) - OVERHEAD_S
        is_last = not is_mid_pair and (is_last or pairs == CHECKPOINTS[-1])
        if is_last or (not is_mid_pair and pairs in CHECKPOINTS):
            findings.figures = verdicts.compare_metrics(findings.blocks, findings.tolerances)
            if findings.output is None:
                compare_outputs = partial(output_verdict.compare_outputs, comparison, is_last=is_last)
                findings.output = harness.run_while_renewing(compare_outputs)
            verdict, why = verdicts.get_verdict(findings)
            if is_last or verdict != Verdict.INCONCLUSIVE:
                notes = verdicts.describe_settling(findings, comparison.workload_class.name)
                services.conclude(comparison, verdict, " ".join([why, *notes]), findings)
                return
        harness.expected_s = min(harness.longest_s, max(harness.expected_s, 1.5 * harness.elapsed_s))
        progress = f"Round {block_count + 1}: the {verdicts.get_side(block_count)}."
        services.report_progress(comparison, progress, findings)

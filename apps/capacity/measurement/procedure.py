"""Run a measurement's parts in order: cold start, steps, layouts, fixed rate, soak, idle period and shutdown."""

import math
import time
from collections.abc import Callable

from django.conf import settings

from apps.capacity.evidence import LOST_MARGINS, Cause, Evidence, Step
from apps.capacity.loadtest.aborts import Inconclusive
from apps.capacity.loadtest.harness import TrialHarness
from apps.capacity.loadtest.load_generator import ArrivalStream, LoadGenerator, ObservationPeriod
from apps.capacity.loadtest.solo_run import run_alone
from apps.capacity.loadtest.step_statistics import is_marginal, require_no_policy_failures
from apps.capacity.measurement import analysis
from apps.capacity.measurement import concurrency_search as search
from apps.capacity.measurement.concurrency_search import SearchBounds, StopReason
from apps.capacity.measurement.durations import Durations
from apps.core.units import MB
from apps.fleet import limits
from apps.fleet.limits import EffectiveLimit
from apps.jobs.trials import settling
from apps.jobs.trials.services import TrialWorkload
from apps.machine.counters import read_counters
from apps.policies.models import Release

FIXED_RATE_SHARE = 0.8
"""The fixed arrival rate, as a share of the throughput with every slot busy. At 100%, the queue would never empty."""
_BACK_OFF = 0.85
_SHUTDOWN_S = 4

ProgressCallback = Callable[[str], None]
"""Saves the evidence so far, with a message that says what runs next."""


def get_start_deadline_s(p95_s: float) -> float:
    return max(3, 2 * p95_s)


class MeasurementProcedure:
    def __init__(
        self,
        harness: TrialHarness,
        trial: TrialWorkload,
        release: Release,
        durations: Durations,
        evidence: Evidence,
        report_progress: ProgressCallback,
    ) -> None:
        self._harness, self._trial, self._release, self._durations = harness, trial, release, durations
        self._evidence, self._report_progress = evidence, report_progress
        self._max_per_group = limits.MAX_MEASURED_PER_GROUP if trial.workload_class.pool else 1
        self._bounds = SearchBounds(
            margin_bytes=evidence.margin_share * evidence.memory_bytes,
            route_jobs=trial.route.max_jobs or math.inf,
            route_rate=(trial.route.max_starts_per_minute or math.inf) / 60,
            identities=len(trial.identities) or math.inf,
        )
        self._generator = LoadGenerator(harness, release, self._bounds.margin_bytes)
        self._repeats_left = 3

    def run(self) -> None:
        """Run every part and store a recommendation in the evidence, or raise Inconclusive."""
        evidence = self._evidence
        chosen = self._search(self._run_cold_start())
        remaining_s = self._durations.estimate_after_steps_s(chosen.slot_cycle_s) + self._durations.idle_s
        self._harness.expected_s = self._harness.elapsed_s + remaining_s
        chosen = self._confirm_at_fixed_rate(self._try_layouts(chosen))
        self._soak(chosen)
        self._idle_and_shut_down()
        evidence.left_out += self._durations.left_out
        if reason := analysis.find_inconclusive_reason(evidence, chosen, settings.GROUP_MAX_JOBS):
            evidence.bottleneck = None
            raise Inconclusive(reason)
        evidence.recommendation = analysis.build_recommendation(evidence, chosen, self._bounds)

    def _run_cold_start(self) -> float:
        """Launch a browser and run one job. Return the job's duration."""
        self._report_progress("Starting a browser from cold.")
        self._harness.set_trial_limits(self._release, {})
        [group] = self._harness.set_trial_limits(self._release, {self._trial: EffectiveLimit(1, 1, 1)})
        assert group.ready_at is not None
        self._evidence.lifecycle.launch_s = round((group.ready_at - group.created_at).total_seconds(), 3)
        cold, run, settles = run_alone(self._harness, self._generator, self._trial)
        if not settles:
            self._evidence.notes.append(settling.describe_never_settles(self._trial.workload_class.name))
        elif not run.succeeded:
            raise Inconclusive(f"The representative job failed alone, as {run.error_code}. It is the job {run.id}.")
        self._evidence.settles_alone = settles
        self._evidence.lifecycle.cold_job_s = round(cold.held_s, 3)
        return run.held_s

    def _run_saturated(
        self, concurrency: int, per_group: int, job_s: float, period: ObservationPeriod, stop_every: int = 0
    ) -> Step:
        allowed = EffectiveLimit(concurrency, per_group, concurrency)
        if self._trial.reuses_contexts and not stop_every:
            # Start in new browsers, or the last step's idle contexts would count as memory at rest.
            self._harness.set_trial_limits(self._release, {})
        step = self._generator.run_saturated(self._trial, allowed, job_s, period, self._evidence.objectives, stop_every)
        return require_no_policy_failures(step)

    def _run_step(self, concurrency: int, job_s: float) -> Step:
        self._report_progress(f"Running {concurrency} at once.")
        per_group = math.ceil(concurrency / math.ceil(concurrency / self._max_per_group))
        steps = self._evidence.steps
        step = self._run_saturated(concurrency, per_group, job_s, self._durations.step)
        is_doubtful = analysis.is_disturbed(step) or is_marginal(step, self._evidence.objectives)
        if is_doubtful and self._repeats_left and (not steps or self._has_time_for_step(concurrency)):
            self._repeats_left -= 1
            self._report_progress(f"Running {concurrency} at once again, in case that was a moment's trouble.")
            step = self._run_saturated(concurrency, per_group, job_s, self._durations.step)
        # Idle slots are expected if the route limits starts, or if each job launches a browser.
        is_slow_to_start = self._bounds.route_rate < math.inf or self._max_per_group == 1
        has_idle_slots = not step.missed and step.busy < 0.7 * concurrency
        if self._trial.identities and has_idle_slots and not is_slow_to_start:
            raise Inconclusive(
                f"Only {step.busy:.1f} of {concurrency} slots were in use: jobs on other hosts hold the class's "
                "identities. Pause the class while it is measured."
            )
        search.add_step(step, steps)
        return step

    def _has_time(self, needed_s: float) -> bool:
        return self._harness.elapsed_s + needed_s < self._harness.longest_s

    def _has_time_for_step(self, concurrency: int) -> bool:
        steps, durations = self._evidence.steps, self._durations
        cycle_s = max(search.estimate_job_s(steps, concurrency), concurrency / self._bounds.route_rate)
        after_s = durations.estimate_after_steps_s(1.1 * search.choose_step(steps, self._bounds).slot_cycle_s)
        return self._has_time(durations.step.estimate_s(1.1 * cycle_s) + after_s)

    def _search(self, cold_job_s: float) -> Step:
        evidence, steps, bounds = self._evidence, self._evidence.steps, self._bounds
        alone = self._run_step(1, cold_job_s)
        if alone.missed:
            raise Inconclusive(f"Running alone, the representative job {analysis.describe_miss(alone.missed)}.")
        evidence.lifecycle.warm_job_s = round(alone.mean_s(), 3)
        while True:
            higher = search.next_higher_concurrency(steps, bounds, self._max_per_group)
            if isinstance(higher, StopReason) or not self._has_time_for_step(higher):
                break
            self._run_step(higher, search.estimate_job_s(steps, higher))
        while (between := search.next_intermediate_concurrency(steps, bounds)) and self._has_time_for_step(between):
            self._run_step(between, search.estimate_job_s(steps, between))
        stop, chosen = higher if isinstance(higher, StopReason) else None, search.choose_step(steps, bounds)
        if noise := analysis.describe_disturbance(steps, chosen):
            raise Inconclusive(noise)
        bottleneck = analysis.find_bottleneck(steps, stop, has_proxy=bool(self._trial.route.proxy_address))
        is_wide = between and not search.has_converged(steps, bounds, is_ceiling=bottleneck.cause.is_outside_host)
        if is_wide or (stop is None and len(steps) == 1):
            raise Inconclusive("The time ran out before the limit was narrowed down: the job is too slow for this run.")
        evidence.bottleneck = bottleneck
        if stop is None:
            evidence.left_out.append("The time ran out before any step failed, so a higher limit may hold.")
        elif between:
            evidence.left_out.append(f"The time ran out before {between} at once was tried.")
        if any(map(analysis.is_disturbed, steps)):
            evidence.notes.append("Something else was using much of the host's CPU, so the rates may be low.")
        return chosen

    def _try_layouts(self, chosen: Step) -> Step:
        evidence, concurrency = self._evidence, chosen.concurrency
        evidence.layouts.append(chosen)
        per_group = math.ceil(chosen.per_group / 2)
        if per_group == chosen.per_group:
            evidence.notes.append("Each group runs one job at a time, so there is no other layout to try.")
            return chosen
        if not self._has_time(self._durations.estimate_after_steps_s(chosen.slot_cycle_s)):
            evidence.left_out.append(f"The time ran out before a layout of {per_group} per group was tried.")
            return chosen
        added_groups, pids = math.ceil(concurrency / per_group) - chosen.groups, chosen.usage.pids
        lacks_pids = pids and pids.available_at_peak - added_groups * search.GROUP_PIDS < pids.margin
        added_bytes = added_groups * chosen.usage.pss_at_rest_bytes / chosen.groups
        # The trial may dip into the margin, halfway to the emergency threshold, to find out whether the layout fits.
        floor = (evidence.margin_share + evidence.emergency_memory) / 2 * evidence.memory_bytes
        if chosen.usage.available_at_rest_bytes - added_bytes < floor or lacks_pids:
            evidence.left_out.append(f"A layout of {per_group} per group was not tried: its browsers would not fit.")
            return chosen
        self._report_progress(f"Running {concurrency} at once, {per_group} per group.")
        other = self._run_saturated(concurrency, per_group, chosen.mean_s(), self._durations.step)
        evidence.layouts.append(other)
        # More groups use more memory, so the other layout must be clearly faster.
        return other if not other.missed and other.jobs_per_s * search.ENOUGH_THROUGHPUT > chosen.jobs_per_s else chosen

    def _confirm_at_fixed_rate(self, chosen: Step) -> Step:
        """Confirm the chosen step at a fixed arrival rate, or else a lower one. Return the step that passed."""
        evidence, durations = self._evidence, self._durations
        while True:
            limit, rate = chosen.concurrency, FIXED_RATE_SHARE * min(chosen.jobs_per_s, self._bounds.route_rate)
            self._report_progress(f"Offering {rate:.2f} jobs/s at a limit of {limit}.")
            deadline_s = get_start_deadline_s(chosen.phases_ms["total"].p95 / 1000)
            allowed = EffectiveLimit(limit, chosen.per_group, limit)
            stream = ArrivalStream(self._trial, allowed, rate, deadline_s, evidence.objectives)
            [offered] = self._generator.run_fixed_rate([stream], durations.get_fixed_rate_s(chosen.mean_s()))
            evidence.fixed_rate.append(offered)
            if not offered.missed:
                return chosen
            lower = int(limit * _BACK_OFF)
            has_time = self._has_time(durations.estimate_after_steps_s(chosen.slot_cycle_s))
            can_go_on = lower and len(evidence.fixed_rate) < 4 and has_time
            known = next((step for step in evidence.steps if step.concurrency == lower), None)
            if not can_go_on or (chosen := known or self._run_step(lower, chosen.mean_s())).missed:
                miss = analysis.describe_miss(offered.missed)
                raise Inconclusive(f"At a fixed arrival rate, the limit of {limit} {miss}.")

    def _soak(self, chosen: Step) -> None:
        soak, durations, limit = self._evidence.soak, self._durations, chosen.concurrency
        bottleneck, allowed = self._evidence.bottleneck, EffectiveLimit(limit, chosen.per_group, limit)
        for number in range(1, durations.soak_rounds + 1):
            self._report_progress(
                f"Soaking at {limit} at once, with jobs stopped on purpose: round {number} of {durations.soak_rounds}."
            )
            step = self._run_saturated(limit, chosen.per_group, chosen.mean_s(), durations.soak, durations.stop_every)
            soak.rounds.append(step)
            # A site keeps serving a job that was stopped, which overloads a site that is already at its limit.
            if step.missed not in LOST_MARGINS and step.completed and bottleneck and bottleneck.cause == Cause.SITE:
                step.missed = None
            if analysis.find_soak_miss(soak):
                return
            sampler, _ = self._generator.prepare_idle_host({self._trial: allowed})
            soak.residual_bytes.append(sampler.at_rest.pss_bytes)
        analysis.record_soak_growth(soak)
        if growth := soak.residual_growth_bytes_per_job:
            self._evidence.notes.append(f"Residual memory kept growing, by {growth / MB:.2f} MB a job.")
        cuts = [soak_round.cuts for soak_round in soak.rounds if soak_round.cuts]
        if not (any(stopped.cancelled for stopped in cuts) and any(stopped.timed_out for stopped in cuts)):
            self._evidence.left_out.append("The job ended too soon to be both cancelled and timed out on purpose.")

    def _idle_and_shut_down(self) -> None:
        lifecycle, harness = self._evidence.lifecycle, self._harness
        assert lifecycle.cold_job_s is not None
        if self._has_time(self._durations.idle_s + lifecycle.cold_job_s + 1 / self._bounds.route_rate + 2):
            self._idle()
        else:
            self._evidence.left_out.append("The time ran out before the idle period.")
        self._report_progress("Shutting the browser down.")
        began, harness.longest_s = time.monotonic(), harness.longest_s + _SHUTDOWN_S  # the shutdown cannot be skipped
        harness.set_trial_limits(self._release, {})
        lifecycle.shutdown_s = round(time.monotonic() - began, 3)

    def _idle(self) -> None:
        lifecycle, harness = self._evidence.lifecycle, self._harness
        self._report_progress("Leaving the browser idle.")
        harness.set_trial_limits(self._release, {self._trial: EffectiveLimit(1, 1, 1)})
        before = read_counters()
        harness.wait(self._durations.idle_s)
        lifecycle.idle_s, lifecycle.cpu_when_idle = self._durations.idle_s, round(read_counters().cpu_since(before), 3)
        if (run := self._generator.run_one_job(self._trial)).succeeded:
            lifecycle.job_after_idle_s = round(run.held_s, 3)
        else:
            self._evidence.notes.append(f"The first job after the idle period failed, as {run.error_code}.")

"""Put load on a reserved host: keep every slot busy, or submit jobs at a fixed arrival rate."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from apps.capacity.evidence import LOST_MARGINS, Arrivals, Cuts, Miss, Objectives, Step
from apps.capacity.loadtest import step_statistics
from apps.capacity.loadtest.aborts import JobExceedsMargin
from apps.capacity.loadtest.harness import TICK_S, TrialHarness
from apps.capacity.loadtest.host_sampler import LoadTestSampler
from apps.capacity.loadtest.step_statistics import TrialRun, require_no_policy_failures
from apps.fleet.limits import EffectiveLimit
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.trials import reservations
from apps.jobs.trials import services as trials
from apps.jobs.trials.services import TrialWorkload
from apps.policies.models import Release

_MEMORY_SAMPLE_INTERVAL_S = 2.5
_SINGLE_JOB_START_S = 60
_QUEUE_AHEAD_S = 2
"""Jobs are queued this long before they are due, so that a busy host cannot delay their arrival."""
_REST_S = 0.3
"""Time for the renderers of closed contexts to exit."""
_STOP_REASONS = ("cancelled", "timeout")


@dataclass(frozen=True)
class ObservationPeriod:
    """How long a steady load is observed: for the minimum, and then until it is stable or reaches the maximum."""

    min_s: float
    max_s: float
    min_cycles: float = 1
    """A cycle is one finished job for each slot."""
    max_cycles: float = 2
    max_spread: float = math.inf
    warms_up: bool = True

    def estimate_s(self, job_s: float) -> float:
        """Estimate the whole load: the ramp, the ramp's jobs if it warms up, this period and the last jobs."""
        return 1 + (3 if self.warms_up else 2) * job_s + max(self.min_s, self.min_cycles * job_s)

    def is_over(self, sample: Sequence[TrialRun], seconds: float, concurrency: int) -> bool:
        cycles = len(sample) / concurrency
        if seconds < self.min_s or cycles < self.min_cycles or len(sample) < 2:
            return False
        if seconds >= self.max_s and cycles >= self.max_cycles:
            return True
        # A single failure does not give a failure rate, so keep observing.
        has_one_failure = sum(not run.succeeded for run in sample) == 1
        return not has_one_failure and step_statistics.compute_spread(sample) <= self.max_spread


class LoadGenerator:
    def __init__(self, harness: TrialHarness, release: Release, margin_bytes: float) -> None:
        self._harness, self._release, self._margin_bytes = harness, release, margin_bytes
        self._thread = ThreadPoolExecutor(1, "host-sampler")
        self._next_memory_sample_at = 0.0
        self._lost_margin: Miss | None = None

    def prepare_idle_host(self, limits: Mapping[TrialWorkload, EffectiveLimit]) -> tuple[LoadTestSampler, int]:
        """Delete the last load's jobs and open the groups. Return a sampler, and the number of groups."""
        self._harness.delete_trial_jobs()
        groups = self._harness.set_trial_limits(self._release, limits)
        self._harness.tick(_REST_S)
        self._lost_margin, self._next_memory_sample_at = None, math.inf
        return LoadTestSampler(self._harness.host, self._thread), len(groups)

    def _check_margin(self, sampler: LoadTestSampler) -> bool:
        """Sample the host. Once a margin is lost, stop all jobs before the host is at risk, and return false."""
        sampler.sample_available()
        if not self._lost_margin and (lost := self._find_lost_margin(sampler)):
            self._lost_margin = lost
            reservations.cancel_jobs(self._harness.reservation)
        if time.monotonic() >= self._next_memory_sample_at:
            # Sample less often as time passes, since sampling uses the CPU that is being measured.
            interval_s = _MEMORY_SAMPLE_INTERVAL_S * min(4, 1 + len(sampler.memory_samples))
            self._next_memory_sample_at = time.monotonic() + interval_s
            sampler.sample_process_memory()
        return not self._lost_margin

    def _find_lost_margin(self, sampler: LoadTestSampler) -> Miss | None:
        if sampler.min_available_bytes < self._margin_bytes:
            return Miss.MARGIN
        return Miss.PIDS_MARGIN if sampler.pids and sampler.pids.available_at_peak < sampler.pids.margin else None

    def _start_observing(self, sampler: LoadTestSampler, job_s: float) -> float:
        sampler.start_counters()
        self._next_memory_sample_at = time.monotonic() + min(job_s / 2, 1)
        return self._harness.now

    def _wait_for_jobs(self, sampler: LoadTestSampler) -> None:
        while self._harness.unfinished_runs:
            self._harness.tick()
            self._check_margin(sampler)

    def run_one_job(self, trial: TrialWorkload) -> TrialRun:
        sampler, _ = self.prepare_idle_host({trial: EffectiveLimit(1, 1, 1)})
        start_within_s = _SINGLE_JOB_START_S + trial.timeout_s
        [run] = self._harness.submit_jobs(trial, [self._harness.now], start_within_s=start_within_s)
        self._wait_for_jobs(sampler)
        if self._lost_margin:
            resource = LOST_MARGINS[self._lost_margin]
            raise JobExceedsMargin(f"One job alone leaves the host less than its margin of {resource}.")
        return run

    def run_saturated(
        self,
        trial: TrialWorkload,
        allowed: EffectiveLimit,
        job_s: float,
        period: ObservationPeriod,
        objectives: Objectives,
        stop_every: int = 0,
    ) -> Step:
        """Keep every slot busy for the period, and return the step. `job_s` is a job's expected duration."""
        harness, concurrency = self._harness, allowed.per_host
        sampler, groups = self.prepare_idle_host({trial: allowed})
        runs: list[TrialRun] = []
        sampler.start_counters()  # in case the step is stopped before it is warm
        began, full_at, since = harness.now, math.inf, math.inf
        # Ramp up: jobs that start together stay synchronised, so their peaks of CPU and memory would coincide.
        ramp_s = job_s * (concurrency - 1) / concurrency * (1 if period.warms_up else 0.5)
        backlog = max(2, math.ceil(4 * TICK_S * concurrency / job_s), min(concurrency, len(trial.identities)))
        first_in_slots: list[TrialRun] = []
        while self._check_margin(sampler):
            if harness.now >= began + ramp_s:
                full_at = min(full_at, harness.now)
            wanted = concurrency + backlog
            if harness.now < full_at:
                wanted = 1 + int((concurrency - 1) * (harness.now - began) / ramp_s)
            runs += self._submit(trial, wanted - len(harness.unfinished_runs), runs, stop_every, job_s)
            if trial.reuses_contexts and harness.now == full_at:
                first_in_slots = harness.unfinished_runs[:concurrency]
            unfinished = len(harness.unfinished_runs)
            harness.tick()
            if trial.reuses_contexts:  # warm jobs can be many times faster than `job_s`, and must not empty the queue
                backlog = max(backlog, 3 * (unfinished - len(harness.unfinished_runs)))
            self._cancel_due(job_s)
            # Jobs from the ramp ran under a lighter load, so wait until they have finished.
            # With reuse, also wait for each slot's first job, which had no warm context.
            is_steady = not period.warms_up or (
                sum((run.finished or 0) > full_at for run in runs) >= concurrency - 1
                and all(run.finished for run in first_in_slots)
            )
            if since == math.inf and harness.now > full_at and is_steady:
                since = self._start_observing(sampler, job_s)
            sample, observed_s = step_statistics.select_observed(runs, since, harness.now), harness.now - since
            lacks_stops = stop_every and {run.stop_reason for run in _select_stopped(runs)} != set(_STOP_REASONS)
            awaits_stops = lacks_stops and observed_s <= 3 * max(period.max_s, job_s)
            if not awaits_stops and period.is_over(sample, observed_s, concurrency):
                break
        until, usage = harness.now, sampler.get_usage()
        harness.drain_jobs(lambda: self._check_margin(sampler))
        usage.available_at_peak_bytes = sampler.min_available_bytes
        since = began if since == math.inf else since
        step_statistics.exclude_cold_starts_after_stops(runs, since, until)
        step = step_statistics.build_step(runs, since, until, allowed, groups, usage)
        step.cuts = self._summarise_stopped_jobs(runs) if stop_every else None
        return self._record_miss(step, objectives)

    def _submit(
        self, trial: TrialWorkload, count: int, earlier: Sequence[TrialRun], stop_every: int, job_s: float
    ) -> list[TrialRun]:
        """Submit `count` more jobs after the `earlier` ones. Every `stop_every`th is to be cancelled or timed out."""
        sent = len(earlier)
        numbers = [number for number in range(sent + 1, sent + 1 + count) if stop_every and number % stop_every == 0]
        now, runs = self._harness.now, []
        for number in numbers:
            reason = _STOP_REASONS[number // stop_every % 2]
            timeout_s = choose_forced_timeout_s(job_s, earlier) if reason == "timeout" else None
            runs += self._harness.submit_jobs(trial, [now], stop_reason=reason, timeout_s=timeout_s)
        return runs + self._harness.submit_jobs(trial, [now] * (count - len(numbers)))

    def _cancel_due(self, job_s: float) -> None:
        for run in self._harness.unfinished_runs:
            if run.stop_reason == "cancelled" and run.started and self._harness.now - run.started >= job_s / 2 - TICK_S:
                job_transitions.request_cancellation(run.id)

    def _summarise_stopped_jobs(self, runs: Sequence[TrialRun]) -> Cuts:
        stopped = _select_stopped(runs)
        while self._harness.run_while_renewing(artifact_storage.delete_stray_files):
            pass
        closes = [run.timings_ms["close"] for run in stopped if "close" in run.timings_ms]
        return Cuts(
            cancelled=sum(run.stop_reason == "cancelled" for run in stopped),
            timed_out=sum(run.stop_reason == "timeout" for run in stopped),
            close_ms=step_statistics.compute_distribution(closes) if closes else None,
            released=trials.have_cleaned_up([run.id for run in stopped]),
        )

    def _record_miss(self, step: Step, objectives: Objectives) -> Step:
        if self._lost_margin:
            step.missed = self._lost_margin
        elif step.arrivals and step.arrivals.dropped:
            step.missed = Miss.DROPPED
        else:
            step.missed = step_statistics.find_missed_objective(step, objectives)
        return step

    def run_fixed_rate(self, streams: Sequence["ArrivalStream"], seconds: float) -> list[Step]:
        """Submit jobs at each stream's rate for `seconds`, whether or not earlier jobs have finished."""
        harness = self._harness
        sampler, groups = self.prepare_idle_host({stream.trial: stream.allowed for stream in streams})
        for stream in streams:
            if stream.trial.reuses_contexts:  # give each slot a warm context, as it has in service
                harness.submit_jobs(stream.trial, [harness.now] * stream.allowed.per_host)
                self._wait_for_jobs(sampler)
        since = self._start_observing(sampler, 2) + TICK_S
        times = [[since + at / stream.rate for at in range(max(3, round(seconds * stream.rate)))] for stream in streams]
        runs: list[list[TrialRun]] = [[] for _ in streams]
        usage = None
        while self._check_margin(sampler) and (harness.unfinished_runs or any(times)):
            for stream, coming, sent in zip(streams, times, runs, strict=True):
                if coming and coming[0] < harness.now + _QUEUE_AHEAD_S / 2:
                    batch = [at for at in coming if at < harness.now + _QUEUE_AHEAD_S]
                    del coming[: len(batch)]
                    sent += harness.submit_jobs(stream.trial, batch, start_within_s=stream.start_within_s)
            waits_s = [run.due - harness.now for run in harness.unfinished_runs if run.due > harness.now]
            harness.tick(min([TICK_S, *waits_s]))
            if usage is None and harness.now >= since + seconds:
                usage = sampler.get_usage()
        usage = usage or sampler.get_usage()
        harness.drain_jobs()
        usage.available_at_peak_bytes = sampler.min_available_bytes
        steps = []
        for stream, sent in zip(streams, runs, strict=True):
            step = step_statistics.build_step(sent, since, harness.now, stream.allowed, groups, usage)
            _add_arrival_figures(stream, sent, step)
            steps.append(require_no_policy_failures(self._record_miss(step, stream.objectives)))
        return steps


@dataclass(frozen=True)
class ArrivalStream:
    trial: TrialWorkload
    allowed: EffectiveLimit
    rate: float
    start_within_s: float
    objectives: Objectives


def _add_arrival_figures(stream: ArrivalStream, runs: Sequence[TrialRun], step: Step) -> None:
    started = [run for run in runs if run.has_run]
    step.arrivals = Arrivals(
        rate=round(stream.rate, 3),
        offered=len(runs),
        started=len(started),
        completed=step.completed,
        dropped=len(runs) - len(started),
    )
    if started:
        response_ms = [((run.finished or 0) - run.due) * 1000 for run in started]
        step.phases_ms["response"] = step_statistics.compute_distribution(response_ms)
        # From the first arrival to the last finish, minus one job's duration, by which finishes always lag arrivals.
        last_finish = max(run.finished or 0 for run in started)
        span_s = last_finish - runs[0].due - statistics.fmean(run.held_s for run in started)
        step.jobs_per_s = round(step.completed / max(span_s, len(runs) / stream.rate), 3)


def choose_forced_timeout_s(job_s: float, earlier: Sequence[TrialRun]) -> float:
    """Return the timeout for a job that is meant to time out.

    The wait for a page to settle ends before the timeout, so such a job may succeed. The next one then gets less time.
    """
    escaped = sum(run.stop_reason == "timeout" and run.state == "succeeded" for run in earlier)
    return job_s / 2 / 4.0 ** min(escaped, 3)


def _select_stopped(runs: Sequence[TrialRun]) -> list[TrialRun]:
    """Return the runs that were stopped on purpose. Some of those meant to be stopped finish first."""
    return [run for run in runs if run.has_run and run.stop_reason and run.error_code == run.stop_reason]

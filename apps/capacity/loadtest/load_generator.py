"""The loads that a measurement puts on its host: every slot kept busy, or jobs arriving at a fixed rate."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from apps.capacity.evidence import LOST_MARGINS, Arrivals, Cuts, Miss, Objectives, Step
from apps.capacity.loadtest import step_statistics
from apps.capacity.loadtest.aborts import Inconclusive, JobExceedsMargin
from apps.capacity.loadtest.harness import TICK_S, TrialHarness
from apps.capacity.loadtest.host_sampler import HostSampler
from apps.capacity.loadtest.step_statistics import TrialRun
from apps.fleet.limits import EffectiveLimit
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.trials import services as trials
from apps.jobs.trials.services import TrialWorkload
from apps.policies.models import Release

_MEMORY_SAMPLE_INTERVAL_S = 2.5
_SINGLE_JOB_START_S = 60
_QUEUE_AHEAD_S = 2
"""Arrivals are queued this long before they are due, so that nothing on the host can make one late."""
_REST_S = 0.3
"""For the renderers of closed contexts to exit."""
_STOP_REASONS = ("cancelled", "timeout")


@dataclass(frozen=True)
class ObservationPeriod:
    """How long a load is observed once it is warm: at least the first, and then until it is stable, or the second."""

    min_s: float
    max_s: float
    min_cycles: float = 1
    """Times that every slot has ended a job."""
    max_cycles: float = 2
    stable: float = math.inf
    warms_up: bool = True

    def is_over(self, sample: Sequence[TrialRun], seconds: float, concurrency: int) -> bool:
        turns = len(sample) / concurrency
        if seconds < self.min_s or turns < self.min_cycles or len(sample) < 2:
            return False
        if seconds >= self.max_s and turns >= self.max_cycles:
            return True
        # A single failure is not yet a rate, so it is worth waiting for another.
        return step_statistics.compute_spread(sample) <= self.stable and sum(not it.succeeded for it in sample) != 1


class LoadGenerator:
    def __init__(self, rig: TrialHarness, release: Release, margin_bytes: float) -> None:
        self._harness, self._release, self._margin_bytes = rig, release, margin_bytes
        self._thread = ThreadPoolExecutor(1, "probe")
        self._next_memory_sample_at = 0.0
        self._lost_margin: Miss | None = None

    def prepare_idle_host(self, limits: Mapping[TrialWorkload, EffectiveLimit]) -> tuple[HostSampler, int]:
        """Also gives the number of groups. What the last load's jobs stored is there until this."""
        self._harness.delete_trial_jobs()
        groups = self._harness.set_trial_limits(self._release, limits)
        self._harness.tick(_REST_S)
        self._lost_margin, self._next_memory_sample_at = None, math.inf
        return HostSampler(self._harness.host, self._thread), len(groups)

    def _check_margin(self, probe: HostSampler) -> bool:
        """False once the margin is lost. Every job is then stopped, well before the host is in danger."""
        probe.sample_available()
        if not self._lost_margin and (lost := self._find_lost_margin(probe)):
            self._lost_margin = lost
            self._harness.stop_jobs()
        if time.monotonic() >= self._next_memory_sample_at:
            # Less often as it goes on, since it takes CPU from what it measures.
            self._next_memory_sample_at = time.monotonic() + _MEMORY_SAMPLE_INTERVAL_S * min(
                4, 1 + probe.memory_sample_count
            )
            probe.sample_process_memory()
        return not self._lost_margin

    def _find_lost_margin(self, probe: HostSampler) -> Miss | None:
        if probe.min_available_bytes < self._margin_bytes:
            return Miss.MARGIN
        return Miss.PIDS_MARGIN if probe.pids and probe.pids.available_at_peak < probe.pids.margin else None

    def _start_observing(self, probe: HostSampler, job_s: float) -> float:
        probe.start_counters()
        self._next_memory_sample_at = time.monotonic() + min(job_s / 2, 1)
        return self._harness.now

    def run_one_job(self, what: TrialWorkload) -> TrialRun:
        probe, _ = self.prepare_idle_host({what: EffectiveLimit(1, 1, 1)})
        [run] = self._harness.submit_jobs(
            what, [self._harness.now], start_within_s=_SINGLE_JOB_START_S + what.timeout_s
        )
        while self._harness.unfinished_runs:
            self._harness.tick()
            self._check_margin(probe)
        if self._lost_margin:
            raise JobExceedsMargin(
                f"One job alone leaves the host less than its margin of {LOST_MARGINS[self._lost_margin]}."
            )
        return run

    def run_saturated(
        self,
        what: TrialWorkload,
        allowed: EffectiveLimit,
        job_s: float,
        period: ObservationPeriod,
        objectives: Objectives,
        cut_every: int = 0,
    ) -> Step:
        """Keeps every slot busy. `job_s` is what a job is expected to take."""
        rig, at = self._harness, allowed.per_host
        probe, groups = self.prepare_idle_host({what: allowed})
        runs: list[TrialRun] = []
        probe.start_counters()  # in case the step is stopped before it is warm
        began, full_at, since = rig.now, math.inf, math.inf
        # Jobs that all start together stay in step, and would meet at every peak of CPU and memory.
        ramp_s = job_s * (at - 1) / at * (1 if period.warms_up else 0.5)
        backlog = max(2, math.ceil(4 * TICK_S * at / job_s), min(at, len(what.identities)))
        while self._check_margin(probe):
            if rig.now >= began + ramp_s:
                full_at = min(full_at, rig.now)
            wanted = at + backlog if rig.now >= full_at else 1 + int((at - 1) * (rig.now - began) / ramp_s)
            runs += self._submit_more(what, wanted - len(rig.unfinished_runs), len(runs), cut_every, job_s)
            rig.tick()
            self._cancel_due(job_s)
            # The jobs of the ramp have had a lighter host than the step's.
            is_warm = not period.warms_up or sum((it.finished or 0) > full_at for it in runs) >= at - 1
            if since == math.inf and rig.now > full_at and is_warm:
                since = self._start_observing(probe, job_s)
            has_cut = not cut_every or _has_both_stop_reasons(runs) or rig.now - since > 3 * max(period.max_s, job_s)
            if has_cut and period.is_over(step_statistics.select_observed(runs, since, rig.now), rig.now - since, at):
                break
        until, usage = rig.now, probe.get_usage()
        rig.drain_jobs(lambda: self._check_margin(probe))
        usage.available_at_peak_bytes = probe.min_available_bytes
        step = step_statistics.build_step(runs, began if since == math.inf else since, until, allowed, groups, usage)
        step.cuts = self._summarise_stopped_jobs(runs) if cut_every else None
        return self._record_miss(step, objectives)

    def _submit_more(self, what: TrialWorkload, count: int, sent: int, cut_every: int, job_s: float) -> list[TrialRun]:
        numbers = range(sent + 1, sent + 1 + count)
        cuts = [_STOP_REASONS[it // cut_every % 2] for it in numbers if cut_every and it % cut_every == 0]
        now, runs = self._harness.now, []
        for cut in cuts:
            runs += self._harness.submit_jobs(
                what, [now], stop_reason=cut, timeout_s=job_s / 2 if cut == "timeout" else None
            )
        return runs + self._harness.submit_jobs(what, [now] * (count - len(cuts)))

    def _cancel_due(self, job_s: float) -> None:
        for run in self._harness.unfinished_runs:
            if run.cut == "cancelled" and run.started and self._harness.now - run.started >= job_s / 2 - TICK_S:
                job_transitions.request_cancellation(run.id)

    def _summarise_stopped_jobs(self, runs: Sequence[TrialRun]) -> Cuts:
        cut = _select_stopped(runs)
        while self._harness.run_while_renewing(artifact_storage.delete_stray_files):
            pass
        closes = [it.timings_ms["close"] for it in cut if "close" in it.timings_ms]
        return Cuts(
            cancelled=sum(it.cut == "cancelled" for it in cut),
            timed_out=sum(it.cut == "timeout" for it in cut),
            close_ms=step_statistics.compute_distribution(closes) if closes else None,
            released=trials.have_cleaned_up([it.id for it in cut]),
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
        """Offers each stream's rate for that long, whatever becomes of the jobs."""
        rig = self._harness
        probe, groups = self.prepare_idle_host({it.what: it.allowed for it in streams})
        since = self._start_observing(probe, 2) + TICK_S
        times = [[since + at / it.rate for at in range(max(3, round(seconds * it.rate)))] for it in streams]
        runs: list[list[TrialRun]] = [[] for _ in streams]
        usage = None
        while self._check_margin(probe) and (rig.unfinished_runs or any(times)):
            for stream, coming, sent in zip(streams, times, runs, strict=True):
                if coming and coming[0] < rig.now + _QUEUE_AHEAD_S / 2:
                    batch = [at for at in coming if at < rig.now + _QUEUE_AHEAD_S]
                    del coming[: len(batch)]
                    sent += rig.submit_jobs(stream.what, batch, start_within_s=stream.start_within_s)
            rig.tick(min([TICK_S, *(it.due - rig.now for it in rig.unfinished_runs if it.due > rig.now)]))
            if usage is None and rig.now >= since + seconds:
                usage = probe.get_usage()
        usage = usage or probe.get_usage()
        rig.drain_jobs()
        usage.available_at_peak_bytes = probe.min_available_bytes
        steps = []
        for stream, sent in zip(streams, runs, strict=True):
            step = step_statistics.build_step(sent, since, rig.now, stream.allowed, groups, usage)
            steps.append(
                require_no_policy_failures(
                    self._record_miss(_add_arrival_figures(stream, sent, step), stream.objectives)
                )
            )
        return steps


@dataclass(frozen=True)
class ArrivalStream:
    what: TrialWorkload
    allowed: EffectiveLimit
    rate: float
    start_within_s: float
    objectives: Objectives


def _add_arrival_figures(stream: ArrivalStream, runs: Sequence[TrialRun], step: Step) -> Step:
    started = [it for it in runs if it.has_run]
    step.arrivals = Arrivals(
        rate=round(stream.rate, 3),
        offered=len(runs),
        started=len(started),
        completed=step.completed,
        dropped=len(runs) - len(started),
    )
    if started:
        step.phases_ms["response"] = step_statistics.compute_distribution(
            [((it.finished or 0) - it.due) * 1000 for it in started]
        )
        # From the first arrival to the last end, less the one job's time by which any system lags its arrivals.
        span_s = max(it.finished or 0 for it in started) - runs[0].due - statistics.fmean(it.held_s for it in started)
        step.jobs_per_s = round(step.completed / max(span_s, len(runs) / stream.rate), 3)
    return step


def require_no_policy_failures(step: Step) -> Step:
    if step.failures.get("policy"):
        codes = ", ".join(sorted(step.error_codes))
        raise Inconclusive(f"At {step.concurrency} at once, jobs failed for reasons other than load: {codes}.")
    return step


def _select_stopped(runs: Sequence[TrialRun]) -> list[TrialRun]:
    """Some end by themselves first."""
    return [it for it in runs if it.has_run and it.cut and it.error_code == it.cut]


def _has_both_stop_reasons(runs: Sequence[TrialRun]) -> bool:
    return {it.cut for it in _select_stopped(runs)} == set(_STOP_REASONS)

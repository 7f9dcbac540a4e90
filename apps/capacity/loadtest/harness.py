"""Control a reserved host from the task that owns the reservation: open groups, and submit and poll trial jobs."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime
from typing import TypeVar

from django.db import connections

from apps.capacity.loadtest.aborts import BrowserLaunchFailed, Inconclusive, Interrupted, ReservationEnded
from apps.capacity.loadtest.step_statistics import TrialRun
from apps.core.db import clock
from apps.core.events import event_log
from apps.core.failures import ErrorKind
from apps.core.rendering.formats import pluralize
from apps.core.states import Mode
from apps.fleet import group_planning, groups
from apps.fleet.group_planning import ClassJobs
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Group, GroupState, Reservation
from apps.jobs import retention, warning_codes
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import OPEN_STATES, Job
from apps.jobs.trials import reservations, settling
from apps.jobs.trials import services as trials
from apps.jobs.trials.services import TrialJobSpec, TrialWorkload
from apps.policies.models import Release, Route

T = TypeVar("T")
TICK_S = 0.1
_RENEW_S = 1
_LAUNCH_TIMEOUT_S = 90
_DEFAULT_START_WITHIN_S = 3600


class TrialHarness:
    def __init__(self, reservation: Reservation, expected_s: float) -> None:
        self.reservation = reservation
        self.host = reservation.host
        self.expected_s = expected_s
        """How long the host is expected to be held. Rejected submissions are told to retry after that."""
        self.longest_s = math.inf
        self.now = 0.0
        """The database's time at the last tick."""
        self._mode = self.host.mode
        self.unfinished_runs: list[TrialRun] = []
        self.never_settling: set[TrialWorkload] = set()
        """The workloads that do not settle even when they run alone."""
        self._held_at: float | None = None
        self._renew_at = 0.0
        self._before_hold_s = 0.0
        """The estimated time until the host has finished its accepted jobs."""
        self._uses_by_identity: Counter[int] = Counter()
        self._next_start: dict[int, float] = {}
        """The earliest time of the next start, by route id."""

    @property
    def elapsed_s(self) -> float:
        return 0 if self._held_at is None else time.monotonic() - self._held_at

    def acquire_host(self, longest_s: float, report_progress: Callable[[str], None]) -> None:
        """Wait for the host to finish its accepted jobs, and then hold it for at most `longest_s`."""
        began, most_left, reported_at = time.monotonic(), 0, 0.0
        while left := reservations.hold_when_idle(self.reservation, longest_s):
            most_left = max(most_left, left)
            self._before_hold_s = left * (time.monotonic() - began) / max(1, most_left - left)
            if time.monotonic() - reported_at > 5:
                reported_at = time.monotonic()
                report_progress(f"Waiting for {pluralize(left, 'accepted job')} to finish.")
            self.tick(0.5)
        self.tick(0)
        self._held_at, self._before_hold_s, self.longest_s = time.monotonic(), 0, longest_s

    def tick(self, wait_s: float = TICK_S) -> None:
        """Sleep, renew the reservation if that is due, and refresh the unfinished runs."""
        time.sleep(wait_s)
        if time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + _RENEW_S
            self._renew()
        if self.elapsed_s > self.longest_s:
            raise Inconclusive("The time ran out: the job is too slow for a run of this length.")
        by_id, before = {run.id: run for run in self.unfinished_runs}, self.now
        self.now = clock.now().timestamp()
        fields = ("state", "error", "error_code", "warnings", "finished_at")
        attempt_fields = ("attempts__started_at", "attempts__timings_ms", "attempts__traffic", "attempts__warm")
        for row in Job.objects.filter(pk__in=by_id).values("pk", *fields, *attempt_fields):
            run, started_at, finished_at = by_id[row["pk"]], row["attempts__started_at"], row["finished_at"]
            run.started, run.finished = started_at and started_at.timestamp(), finished_at and finished_at.timestamp()
            run.state, run.error_code = row["state"], row["error_code"]
            run.error_kind = (row["error"] or {}).get("kind", "")
            if run.succeeded and settling.counts_as_failed(row["warnings"], settles_alone=run.settles_alone):
                run.failed_to_settle = True
                run.error_kind, run.error_code = ErrorKind.APPLICATION.value, warning_codes.NOT_SETTLED
            run.timings_ms, run.traffic = row["attempts__timings_ms"] or {}, row["attempts__traffic"] or {}
            run.is_warm = bool(row["attempts__warm"])
        self.unfinished_runs = [run for run in self.unfinished_runs if run.state in OPEN_STATES]
        if any(before < run.due <= self.now and not run.started for run in self.unfinished_runs):
            event_log.notify_hosts("job.due", self.reservation.pk)  # no event is logged when a job becomes due

    def _renew(self) -> None:
        if not reservations.renew(self.reservation, self._before_hold_s + max(5, self.expected_s - self.elapsed_s)):
            raise ReservationEnded
        self.host.refresh_from_db(fields=["mode", "shortage"])
        if self.host.mode != self._mode and self.host.mode in (Mode.DRAINING, Mode.RETIRED):
            raise Interrupted(f"The host was taken out of service: it is {self.host.mode}.")
        if self.host.shortage and self._held_at:
            raise Interrupted(f"The host was short of {self.host.shortage}.")

    def wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.tick(min(left, 0.5))

    def get_groups(self) -> list[Group]:
        """Return the host's open groups, except paused ones, which stay open and idle."""
        return list(groups.open_on(self.host).exclude(mode=Mode.PAUSED, state=GroupState.ACTIVE).order_by("pk"))

    def set_trial_limits(self, release: Release, limits: Mapping[TrialWorkload, EffectiveLimit]) -> list[Group]:
        """Set the trial limits, and wait until the host has exactly the groups that they need."""
        by_class = {trial.workload_class.pk: limit for trial, limit in limits.items()}
        reservations.set_trial_limits(self.reservation, release, by_class)
        demands: dict[str, list[ClassJobs]] = {}
        for trial, limit in limits.items():
            demands.setdefault(trial.workload_class.pool, []).append(ClassJobs(limit.per_host, limit))
        wanted = {pool: group_planning.count_groups_needed(members) if pool else 1 for pool, members in demands.items()}
        began, deadline = self.now, time.monotonic() + _LAUNCH_TIMEOUT_S + 5 * sum(wanted.values())
        target = self.reservation.pk, release.pk, GroupState.ACTIVE
        while True:
            open_groups = self.get_groups()
            ready = [group for group in open_groups if (group.reservation_id, group.release_id, group.state) == target]
            ready.sort(key=lambda group: group.pool)
            if len(ready) == len(open_groups) and Counter(group.pool for group in ready) == wanted:
                return ready
            for pool, in_pool in itertools.groupby(ready, lambda group: group.pool):
                for surplus in list(in_pool)[wanted.get(pool, 0) :]:
                    groups.drain(surplus, "idle")
            failed = self.reservation.groups.filter(reason="launch_failed", closed_at__gt=_to_datetime(began))
            if len(failed) > 1 or time.monotonic() > deadline:
                detail = failed[0].detail if failed else ""
                raise BrowserLaunchFailed(f"The browsers of the release “{release}” did not start. {detail}".strip())
            self.tick()

    def submit_jobs(
        self,
        trial: TrialWorkload,
        due: Sequence[float],
        *,
        start_within_s: float = _DEFAULT_START_WITHIN_S,
        timeout_s: float | None = None,
        stop_reason: str = "",
    ) -> list[TrialRun]:
        """Queue one job for each time in `due`, spread evenly over the class's identities."""
        load, uses = Counter(run.identity_id for run in self.unfinished_runs), self._uses_by_identity
        specs = []
        due = [self._apply_route_rate_limit(trial.route, at) for at in due]
        for at in due:
            identity = min(trial.identities, key=lambda row: (load[row.pk], uses[row.pk]), default=None)
            if identity:
                load[identity.pk] += 1
                uses[identity.pk] += 1
            specs.append(TrialJobSpec(_to_datetime(at), start_within_s, timeout_s or trial.timeout_s, identity))
        jobs = trials.submit_reserved(self.reservation, trial, specs) if specs else []
        settles_alone = trial not in self.never_settling
        runs = [
            TrialRun(job.pk, at, job.identity_id, stop_reason, settles_alone) for job, at in zip(jobs, due, strict=True)
        ]
        self.unfinished_runs += runs
        return runs

    def _apply_route_rate_limit(self, route: Route, at: float) -> float:
        """Delay a start time as needed to keep to the route's starts per minute, which applies to trials too."""
        if route.max_starts_per_minute:
            at = max(at, self._next_start.get(route.pk, 0))
            self._next_start[route.pk] = at + 60 / route.max_starts_per_minute
        return at

    def drain_jobs(self, watch: Callable[[], object] = lambda: None) -> None:
        """Withdraw the queued jobs, and wait for the running ones to finish."""
        job_transitions.cancel_queued([run.id for run in self.unfinished_runs])
        if waiting := [run.due for run in self.unfinished_runs if run.due > self.now]:
            self._next_start = {route: min(at, *waiting) for route, at in self._next_start.items()}
        while self.unfinished_runs:
            self.tick()
            watch()

    def delete_trial_jobs(self) -> None:
        while self.run_while_renewing(lambda: retention.discard_trials(self.reservation)):
            pass

    def run_while_renewing(self, work: Callable[[], T]) -> T:
        """Run `work` in a thread while this one keeps renewing the reservation."""
        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(work)
            thread.submit(connections.close_all)
            while not wait([done], TICK_S).done:
                self.tick(0)
            return done.result()


def _to_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)

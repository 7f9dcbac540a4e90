"""A reserved host, in the hands of the task that owns it: its groups, its trial jobs, and the clock."""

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
from apps.core.db import clock, raw_sql
from apps.core.events import event_log
from apps.core.rendering.formats import pluralize
from apps.core.states import Mode
from apps.fleet import group_planning, groups
from apps.fleet.group_planning import ClassDemand
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Group, GroupState, Reservation
from apps.jobs import retention
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import OPEN_STATES
from apps.jobs.trials import reservations
from apps.jobs.trials import services as trials
from apps.jobs.trials.services import TrialJobSpec, TrialWorkload
from apps.policies.models import Release, Route

T = TypeVar("T")
TICK_S = 0.1
_RENEW_S = 1
_LAUNCH_TIMEOUT_S = 90
_DEFAULT_START_WITHIN_S = 3600
_STATES = """
    SELECT job.id, job.state, date_part('epoch', attempt.started_at), date_part('epoch', job.finished_at),
           coalesce(job.error::json->>'kind', ''), job.error_code, attempt.timings_ms::json, attempt.traffic::json
    FROM jobs_job job LEFT JOIN jobs_attempt attempt ON attempt.job_id = job.id WHERE job.id = ANY(%s)
"""


class TrialHarness:
    def __init__(self, reservation: Reservation, expected_s: float) -> None:
        self.reservation = reservation
        self.host = reservation.host
        self.expected_s = expected_s
        """How long the host is expected to be held, as new work is told."""
        self.longest_s = math.inf
        self.now = 0.0
        """On the database's clock, at the last tick."""
        self._mode = self.host.mode
        self._unfinished: list[TrialRun] = []
        self._held_at: float | None = None
        self._renew_at = 0.0
        self._before_hold_s = 0.0
        self._uses_by_identity: Counter[int] = Counter()
        self._next_start: dict[int, float] = {}
        """By route."""

    @property
    def elapsed_s(self) -> float:
        return 0 if self._held_at is None else time.monotonic() - self._held_at

    def acquire_host(self, longest_s: float, tell: Callable[[str], None]) -> None:
        """Waits for the host to finish the work that it has accepted. It is then held for `longest_s` at most."""
        began, first, told = time.monotonic(), 0, 0.0
        while left := reservations.hold_when_idle(self.reservation, longest_s):
            first = max(first, left)
            self._before_hold_s = left * (time.monotonic() - began) / max(1, first - left)
            if time.monotonic() - told > 5:
                told = time.monotonic()
                tell(f"Waiting for {pluralize(left, 'accepted job')} to finish.")
            self.tick(0.5)
        self.tick(0)
        self._held_at, self._before_hold_s, self.longest_s = time.monotonic(), 0, longest_s

    def tick(self, wait_s: float = TICK_S) -> None:
        """Lets time pass, keeps the reservation, and brings the open runs up to date."""
        time.sleep(wait_s)
        if time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + _RENEW_S
            self._renew()
        if self.elapsed_s > self.longest_s:
            raise Inconclusive("The time ran out: the job is too slow for a run of this length.")
        by_id, before = {run.id: run for run in self._unfinished}, self.now
        self.now = clock.now().timestamp()
        for job_id, *row, timings, traffic in raw_sql.fetch_all(_STATES, [list(by_id)]):
            run = by_id[job_id]
            run.state, run.started, run.finished, run.error_kind, run.error_code = row
            run.timings_ms, run.traffic = timings or {}, traffic or {}
        self._unfinished = [run for run in self._unfinished if run.state in OPEN_STATES]
        if any(before < run.due <= self.now and not run.started for run in self._unfinished):
            event_log.notify_hosts("job.due", self.reservation.pk)  # nothing else announces that a job's time has come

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
        """One that an operator has paused stays open, and idle."""
        return list(groups.open_on(self.host).exclude(mode=Mode.PAUSED, state=GroupState.ACTIVE).order_by("pk"))

    def set_trial_limits(self, release: Release, limits: Mapping[TrialWorkload, EffectiveLimit]) -> list[Group]:
        """Sets the trial limits, and waits until the host has exactly the groups that they call for."""
        reservations.set_trial_limits(
            self.reservation, release, {it.workload_class.pk: own for it, own in limits.items()}
        )
        demands: dict[str, list[ClassDemand]] = {}
        for what, own in limits.items():
            demands.setdefault(what.workload_class.pool, []).append(ClassDemand(own.per_host, own))
        wanted = {pool: group_planning.count_groups_needed(its) if pool else 1 for pool, its in demands.items()}
        began, deadline = self.now, time.monotonic() + _LAUNCH_TIMEOUT_S + 5 * sum(wanted.values())
        while True:
            found = self.get_groups()
            ours = [it for it in found if (it.reservation_id, it.release_id) == (self.reservation.pk, release.pk)]
            ready = sorted((it for it in ours if it.state == GroupState.ACTIVE), key=lambda it: it.pool)
            if len(ready) == len(found) and Counter(it.pool for it in ready) == wanted:
                return ready
            for pool, its in itertools.groupby(ready, lambda it: it.pool):
                for surplus in list(its)[wanted.get(pool, 0) :]:
                    groups.drain(surplus, "idle")
            failed = self.reservation.groups.filter(reason="launch_failed", closed_at__gt=_to_datetime(began))
            if len(failed) > 1 or time.monotonic() > deadline:
                said = failed[0].detail if failed else ""
                raise BrowserLaunchFailed(f"The browsers of the release “{release}” did not start. {said}".strip())
            self.tick()

    def submit_jobs(
        self,
        what: TrialWorkload,
        due: Sequence[float],
        *,
        start_within_s: float = _DEFAULT_START_WITHIN_S,
        timeout_s: float | None = None,
        stop_reason: str = "",
    ) -> list[TrialRun]:
        load = Counter(run.identity_id for run in self._unfinished)
        turns = []
        due = [self._apply_route_rate_limit(what.route, at) for at in due]
        for at in due:
            identity = min(what.identities, key=lambda it: (load[it.pk], self._uses_by_identity[it.pk]), default=None)
            if identity:
                load[identity.pk] += 1
                self._uses_by_identity[identity.pk] += 1
            turns.append(TrialJobSpec(_to_datetime(at), start_within_s, timeout_s or what.timeout_s, identity))
        jobs = trials.submit_reserved(self.reservation, what, turns) if turns else []
        runs = [
            TrialRun(job.pk, what.workload_class.pk, at, job.identity_id, stop_reason)
            for job, at in zip(jobs, due, strict=True)
        ]
        self._unfinished += runs
        return runs

    def _apply_route_rate_limit(self, route: Route, at: float) -> float:
        """A route's ceiling is a promise to whoever is at its other end, so a trial keeps it too."""
        if route.max_starts_per_minute:
            at = max(at, self._next_start.get(route.pk, 0))
            self._next_start[route.pk] = at + 60 / route.max_starts_per_minute
        return at

    @property
    def unfinished_runs(self) -> Sequence[TrialRun]:
        return self._unfinished

    def drain_jobs(self, watch: Callable[[], object] = lambda: None) -> None:
        """Takes back the jobs that wait, and lets the running ones end."""
        job_transitions.cancel_queued([run.id for run in self._unfinished])
        if waiting := [run.due for run in self._unfinished if run.due > self.now]:
            self._next_start = {route: min(at, *waiting) for route, at in self._next_start.items()}
        while self._unfinished:
            self.tick()
            watch()

    def stop_jobs(self) -> None:
        reservations.cancel_jobs(self.reservation)

    def delete_trial_jobs(self) -> None:
        while self.run_while_renewing(lambda: retention.discard_trials(self.reservation)):
            pass

    def run_while_renewing(self, work: Callable[[], T]) -> T:
        """For what may take longer than a reservation lasts without renewal."""
        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(work)
            thread.submit(connections.close_all)
            while not wait([done], TICK_S).done:
                self.tick(0)
            return done.result()


def _to_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)

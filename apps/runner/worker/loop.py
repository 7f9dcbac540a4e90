"""The worker's main loop, which is the life of one group: launch a browser, run jobs in it, drain and close."""

import asyncio
import logging
import os
import shutil
import statistics
import threading
import time
from collections import deque
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path

from django.conf import settings

from apps.browser.chromium.launch import Chromium, LaunchFailed
from apps.browser.execution.attempt import AttemptHooks, run_attempt
from apps.browser.execution.context_pool import ContextPool
from apps.browser.failures import BROWSER_LOST
from apps.browser.steps import function_marker, python_functions
from apps.core import logs
from apps.core.db.plan_cache import has_rows
from apps.core.events import event_log, pg_listener
from apps.core.failures import ErrorKind, Failure
from apps.core.local_lease import LEASE_LAPSED, LocalLease
from apps.core.system.processes import ProcessRef
from apps.fleet import groups, start_pacing
from apps.fleet.models import OPERATIONAL_STATES, Group, GroupState
from apps.jobs.lifecycle import attempt_finish, leases
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.lifecycle.attempt_start import Claim
from apps.jobs.models import ContextState, Job
from apps.jobs.scheduling import claims
from apps.jobspec.outcome import AttemptOutcome
from apps.machine import browser_builds, host_faults
from apps.machine.resources import Resources, count_refused_forks, read_resources
from apps.policies.models.classes import MAX_JOB_TIMEOUT_S
from apps.runner.worker.attempt_reporter import AttemptReporter
from apps.runner.worker.db_thread import RETRY_DELAY_S, DatabaseThread, DatabaseUnavailable
from apps.runner.worker.leak_detector import ContextLeakDetector
from apps.runner.worker.memory_release import MemoryRelease
from apps.runner.worker.wakeup import ClaimWakeup

logger = logging.getLogger(__name__)

HEARTBEAT_S = 2
POLL_INTERVAL_S = 1
"""No notification is sent when a scheduled job falls due or a route's rate limit resets, so workers also poll."""
IDLE_POLL_INTERVAL_S = 10
"""Used while no job is queued at all. Every new job is announced by a notification."""
REPLACEMENT_GRACE_S = 30
"""How long a browser's other jobs may still run once the browser has to be replaced."""
LATENCY_WINDOW_S = 5
EXIT_TIMEOUT_S = 2
RESOURCES_CACHE_S = 0.2
PREWARM_MIN_HEADROOM = 2
"""Contexts are opened in advance only while the host has this many times its emergency margin."""
_BROWSER_FAILURE_CODES = (BROWSER_LOST.code, "context_failed")
"""A browser can respond to every heartbeat and still fail to open contexts, and would then fail the whole queue."""
_STOPPING = Failure(ErrorKind.INFRASTRUCTURE, "host_stopped", "The job's host was stopped before it had finished.")
_REPLACED = Failure(ErrorKind.INFRASTRUCTURE, "browser_replaced", "The job's browser had to be replaced.")


class Worker:
    """Claims jobs for one group and runs them in its browser, while it renews their leases."""

    _context_pool: ContextPool

    def __init__(self, group: Group) -> None:
        self._group = group
        self._database = DatabaseThread()
        self._memory = MemoryRelease(self._database)
        self._running: dict[int, tuple[Claim, LocalLease]] = {}
        self._unclosed: set[int] = set()
        """Leases whose contexts did not close. Their slots are released when the browser is dead."""
        self._recent: deque[LocalLease] = deque(maxlen=16)
        self._is_accepting = True
        self._may_have_trial = group.host.state not in OPERATIONAL_STATES
        self._is_in_incident = False
        self._function_marker: int | None = None
        """Set once the worker has run a Python function."""
        self._unrecorded_processes: dict[str, ProcessRef] | None = None
        """Set when Playwright's driver has started or exited. If the worker dies, the agent kills what is recorded."""
        self._drain_reason: str | None = None
        self._wakeup = ClaimWakeup(group)
        self._heartbeat_due = asyncio.Event()

    async def run(self) -> None:
        asyncio.get_running_loop().set_default_executor(python_functions.PerJobExecutor())
        reason, detail, refused_forks = None, "", count_refused_forks()
        try:
            async with asyncio.TaskGroup() as tasks:
                loops = self._listen(), self._send_heartbeats(), self._wakeup.refresh_rank(self._database)
                background = [tasks.create_task(loop) for loop in (*loops, self._memory.run())]
                try:
                    await self._run_browser()
                except LaunchFailed as error:
                    reason, detail = "launch_failed", str(error)
                    if count_refused_forks() > refused_forks:
                        detail = f"{host_faults.OUT_OF_PROCESSES.message} {detail}"
                    logger.error("%s could not start its browser: %s", self._group, detail)
                for task in background:
                    task.cancel()
            shutil.rmtree(self._group.folder, ignore_errors=True)
            with suppress(DatabaseUnavailable):  # the agent closes the group of a worker that has exited
                await self._database(attempt_finish.close_group, self._group, reason or self._drain_reason, detail)
        finally:
            self._database.close()
        if self._function_marker:  # a task or a thread that a function left running would keep the worker alive
            last_resort = threading.Timer(EXIT_TIMEOUT_S, os._exit, [0])
            last_resort.daemon = True
            last_resort.start()

    async def _run_browser(self) -> None:
        executable = browser_builds.find_stored_build(self._group.release.digest)
        if executable is None:
            raise LaunchFailed(f"This host no longer has the build of the release {self._group.release}.")
        folder, options = Path(self._group.folder), self._group.release.options
        chromium = await Chromium.launch(executable, folder, options, margin=settings.EMERGENCY_MEMORY)
        self._context_pool = ContextPool(chromium, partial(self._start_draining, "context_stuck"), self._may_prewarm)
        chromium.driver.on_change = partial(self._on_driver_changed, chromium)
        try:
            await self._activate(chromium)
            async with asyncio.TaskGroup() as attempts:
                monitor = attempts.create_task(self._monitor_browser(chromium))
                await self._dispatch(chromium, attempts)
                monitor.cancel()
            with suppress(DatabaseUnavailable):
                await self._database(groups.begin_closing, self._group)
        finally:
            await chromium.close()

    async def _activate(self, chromium: Chromium) -> None:
        ours, sandbox = _get_processes_by_role(chromium), chromium.sandbox
        while True:
            try:
                return await self._database(
                    groups.activate, self._group, ours, sandboxed=sandbox.is_on, sandbox_note=sandbox.note
                )
            except DatabaseUnavailable:
                await asyncio.sleep(RETRY_DELAY_S)

    def _on_driver_changed(self, chromium: Chromium) -> None:
        self._unrecorded_processes = _get_processes_by_role(chromium)
        self._heartbeat_due.set()

    async def _dispatch(self, chromium: Chromium, attempts: asyncio.TaskGroup) -> None:
        """Claim jobs and start a task for each, until the group has drained."""
        while self._is_accepting or self._running:
            self._wakeup.clear()
            try:
                while self._has_room() and (claim := await self._claim(chromium)):
                    lease = LocalLease(claim.valid_until)
                    self._running[claim.lease.pk] = claim, lease
                    self._recent.append(lease)
                    attempts.create_task(self._run_attempt(chromium, claim, lease))
                    self._is_accepting = self._is_accepting and bool(self._group.pool)
            except claims.StartTooSoon as too_soon:
                await asyncio.sleep(too_soon.wait_s)
            else:
                interval_s = IDLE_POLL_INTERVAL_S if await self._is_fleet_idle() else POLL_INTERVAL_S
                await _wait_for_event(self._wakeup, interval_s)

    async def _is_fleet_idle(self) -> bool:
        if self._running or self._wakeup.is_set():
            return False
        with suppress(DatabaseUnavailable):
            return not await self._database(has_rows, Job.objects.queued())
        return False

    def _has_room(self) -> bool:
        return self._is_accepting and len(self._running) < self._group.limit

    async def _claim(self, chromium: Chromium) -> Claim | None:
        # A dead browser fails a job in a millisecond, and would use up the attempts of the whole queue.
        if not chromium.connected:
            self._start_draining("browser_lost")
            return None
        if _get_headroom() < 1:
            return None
        with suppress(DatabaseUnavailable):
            return await self._database(self._claim_trial_or_job)
        return None

    def _claim_trial_or_job(self) -> Claim | None:
        """Claim a job in a single call on the database thread, so that no report of a lost browser comes in between."""
        if self._group.reservation_id:
            return claims.claim_trial_job(self._group)
        trial = claims.claim_trial_job(self._group) if self._may_have_trial or self._is_in_incident else None
        return trial or claims.claim_job(self._group, is_polling=self._wakeup.is_polling)

    async def _run_attempt(self, chromium: Chromium, claim: Claim, lease: LocalLease) -> None:
        logs.set_task_fields(job=claim.lease.job_id, context=claim.lease.pk)
        if claim.spec.function:
            self._function_marker = self._function_marker or function_marker.open_marker(Path(self._group.folder))
            function_marker.set_marker(self._function_marker, claim.lease.pk)
        reporter = AttemptReporter(claim, lease, self._database)
        hooks = AttemptHooks(reporter.record_login_attempt, reporter.start_storing, reporter.claim_code)
        is_startup_check = claim.lease.job.is_startup_check
        with nullcontext() if is_startup_check else self._context_pool.preparing_next(claim.spec):
            outcome = await run_attempt(chromium, claim.spec, lease, self._context_pool, hooks)
            # Drain before the report queues the job again, or the same browser could claim its next attempt too.
            self._drain_if_unusable(claim, outcome)
        logger.info("The attempt ended as %s.", outcome.failure.code if outcome.failure else "a success")
        if is_startup_check:  # it has tested Playwright, which the host may never need again
            await chromium.driver.stop_unless_in_use()
        await reporter.report(outcome)
        del self._running[claim.lease.pk]
        self._memory.job_ended(claim)
        self._wakeup.set()

    def _drain_if_unusable(self, claim: Claim, outcome: AttemptOutcome) -> None:
        """Start draining if an attempt has shown that this browser or worker should take no more jobs."""
        if outcome.failure and outcome.failure.code in _BROWSER_FAILURE_CODES and not outcome.playwright_lost:
            self._start_draining(outcome.failure.code)
        # The limit on open files is per process, so the next attempt gets a new worker and browser.
        if outcome.failure and outcome.failure.code == host_faults.OUT_OF_SOCKETS:
            self._start_draining(outcome.failure.code, grace_s=MAX_JOB_TIMEOUT_S)
        if outcome.left_running:
            self._start_draining("function_overran", grace_s=MAX_JOB_TIMEOUT_S)
        if not outcome.closed:
            self._unclosed.add(claim.lease.pk)
            self._start_draining("context_stuck")

    def _may_prewarm(self) -> bool:
        return self._is_accepting and _get_headroom() >= PREWARM_MIN_HEADROOM

    def _start_draining(self, reason: str, grace_s: float = REPLACEMENT_GRACE_S) -> None:
        """Stop claiming jobs, and stop the running ones after `grace_s`. The agent opens a replacement group."""
        if self._drain_reason is None:
            logger.warning("%s is being replaced: %s.", self._group, reason)
            self._drain_reason = reason
            asyncio.get_running_loop().call_later(grace_s, self._stop_jobs, _REPLACED)
        self._is_accepting = False
        self._wakeup.set()
        self._heartbeat_due.set()

    def _stop_jobs(self, reason: Failure) -> None:
        for _, lease in self._running.values():
            lease.stop(reason)

    async def _monitor_browser(self, chromium: Chromium) -> None:
        """List the browser's contexts regularly, to check that it responds and has leaked none."""
        leak_detector, missed = ContextLeakDetector(), 0
        while missed < 2:  # a very large capture can delay one response
            ours = set(chromium.gates)
            contexts = await chromium.list_context_ids()
            missed = missed + 1 if contexts is None else 0
            if contexts is not None:
                if leak_detector.has_leak(contexts, ours | chromium.gates):
                    self._start_draining("stray_context")
                self._context_pool.clear_unless_allowed()
                await asyncio.sleep(HEARTBEAT_S)
        self._start_draining("browser_lost")
        self._stop_jobs(BROWSER_LOST)

    async def _listen(self) -> None:
        # A trial is timed, and must not wait for a poll.
        async for notification in pg_listener.listen(event_log.WORK_CHANNEL, may_poll=not self._group.reservation_id):
            if notification.kind == "job.cancel_requested":
                if any(str(claim.lease.job_id) == notification.subject for claim, _ in self._running.values()):
                    self._heartbeat_due.set()
            elif notification.kind in ("group.draining", "group.closing", "group.resized"):
                if notification.subject == str(self._group.pk):
                    self._heartbeat_due.set()
            elif notification.kind in ("host.ready", "host.standby") and notification.subject == self._group.host.name:
                self._may_have_trial = False
                self._wakeup.set()
            else:
                self._wakeup.handle_notification(notification)

    async def _send_heartbeats(self) -> None:
        while True:
            self._heartbeat_due.clear()
            with suppress(DatabaseUnavailable):
                await self._heartbeat()
            await _wait_for_event(self._heartbeat_due, HEARTBEAT_S)

    async def _heartbeat(self) -> None:
        """Renew the leases, report to the database, and follow any change of the group's state or limit."""
        held = {lease_id: lease for lease_id, (_, lease) in self._running.items()}
        asked_at = time.monotonic()
        # Do not renew a lease that has lapsed locally, since its job can no longer be reported.
        contexts = {lease_id: ContextState[lease.phase.name] for lease_id, lease in held.items() if not lease.lapsed}
        renewals = await self._database(leases.renew, contexts) if contexts else {}
        for lease_id, lease in held.items():
            if renewal := renewals.get(lease_id):
                lease.extend(asked_at + renewal.remaining_s - leases.SAFETY_MARGIN_S)
                if renewal.cancel_requested:
                    lease.stop(job_transitions.CANCELLED)
            else:
                lease.stop(LEASE_LAPSED)

        if processes := self._unrecorded_processes:
            await self._database(groups.record_processes, self._group, processes)
            if self._unrecorded_processes is processes:
                self._unrecorded_processes = None
        if self._drain_reason:
            await self._database(groups.drain, self._group, self._drain_reason)
        latencies = [took for lease in self._recent if (took := lease.opening_s(LATENCY_WINDOW_S)) is not None]
        limit = self._group.limit
        reply = await self._database(groups.heartbeat, self._group, statistics.median(latencies or [0]))
        state, self._is_in_incident = reply
        if self._group.limit > limit:
            self._wakeup.set()
        if state not in (GroupState.STARTING, GroupState.ACTIVE):
            self._is_accepting = False
            self._wakeup.set()
        if state in (GroupState.CLOSING, GroupState.CLOSED):
            self._stop_jobs(_STOPPING)
        await self._database(attempt_finish.release_slots, self._group, {*self._running, *self._unclosed})


def _get_processes_by_role(chromium: Chromium) -> dict[str, ProcessRef]:
    processes = {"worker": ProcessRef.of(os.getpid()), "driver": chromium.driver.process, "browser": chromium.process}
    return {role: process for role, process in processes.items() if process}


def _get_headroom() -> float:
    """Return the available memory or pids as a multiple of its emergency threshold, whichever is less."""
    resources = _read_cached_resources(int(time.monotonic() / RESOURCES_CACHE_S))
    memory_headroom = start_pacing.memory_share(resources) / float(settings.EMERGENCY_MEMORY)
    return min(memory_headroom, start_pacing.pids_headroom(resources))


@lru_cache(maxsize=1)
def _read_cached_resources(moment: int) -> Resources:
    """Read resources once per `moment`. The agent's sample is too old: pages can use up memory within a second."""
    return read_resources()


async def _wait_for_event(event: asyncio.Event, timeout_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()

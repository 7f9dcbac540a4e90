"""Runs one attempt, from opening its gate to closing its context."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from apps.browser import failures
from apps.browser.capture.adjustments.adjuster import PageAdjuster
from apps.browser.capture.paint_scale import reduce_paint_scale
from apps.browser.capture.screenshot import Screenshotter
from apps.browser.chromium import renderer_crashes, service_crashes
from apps.browser.chromium.launch import PING_S, Chromium
from apps.browser.chromium.memory_watchdog import SuspectKill
from apps.browser.diagnostics.collector import DiagnosticsCollector
from apps.browser.execution.context_pool import ContextPool
from apps.browser.execution.job_context import CLOSE_S, ContextKey, JobContext
from apps.browser.execution.job_playwright import JobPlaywright
from apps.browser.executors.base import Executor, RunningJob
from apps.browser.executors.capture import CaptureExecutor
from apps.browser.failures import BrowserError
from apps.browser.one_time_codes import ClaimCode, OneTimeCodes, check_seeds
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.network_monitor import NetworkMonitor
from apps.browser.page.tabs import Tabs
from apps.browser.saved_session import storage_state
from apps.browser.saved_session.inflight_requests import InflightRequests
from apps.browser.timeouts import Timeouts
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.core.local_lease import ContextPhase, LocalLease
from apps.jobspec.attempt import AttemptSpec
from apps.jobspec.outcome import TRACE_REFUSED, AttemptOutcome
from apps.jobspec.outputs import Screenshot
from apps.machine import host_faults
from apps.machine.resources import count_refused_forks

logger = logging.getLogger(__name__)

CANCEL_S = 1
_FAILURE_SCREENSHOT_S = 4
_HOST_POLL_S = 1

_INTERNAL_ERROR = Failure(
    ErrorKind.INFRASTRUCTURE, "internal_error", "Loadline failed; the worker's log has the cause."
)
_MAY_HIDE_HOST_FAULT = (ErrorKind.APPLICATION, ErrorKind.TIMEOUT, ErrorKind.NETWORK)
_APPLY_PROFILE_OR_COOKIES = ("Emulation.", "Storage.setCookies")


@dataclass(frozen=True)
class AttemptHooks:
    before_login: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
    """Records that a password is about to be sent, in case the worker dies before it can report that."""
    before_close: Callable[[AttemptOutcome], None] = lambda _: None
    """Called with a successful outcome and all its captures, before the context closes."""
    claim_code: ClaimCode | None = None
    """Needed by a job that uses one-time codes."""


async def run_attempt(
    chromium: Chromium,
    spec: AttemptSpec,
    lease: LocalLease,
    pool: ContextPool | None = None,
    hooks: AttemptHooks | None = None,
) -> AttemptOutcome:
    """Run an attempt. Never raises, and returns within `GRACE_S` of the job's timeout."""
    builder = OutcomeBuilder(spec)
    chromium.jobs += 1
    try:
        _check_before_start(spec)
        job_context = (await pool.warm.take(spec, lease) or pool.take(spec)) if pool is not None else None
        job_context = job_context or JobContext(chromium, ContextKey.for_attempt(spec))
        await _AttemptRunner(chromium, spec, job_context, builder, hooks or AttemptHooks()).run(lease, pool)
    except JobFailed as error:
        builder.fail(error.failure)
    except Exception as error:
        logger.exception("Could not run the attempt")
        builder.fail(host_faults.from_exception(error) or _INTERNAL_ERROR)
    finally:
        chromium.jobs -= 1
    if builder.outcome.failure:
        builder.outcome.captures = [capture for capture in builder.outcome.captures if not capture.is_output]
    return builder.outcome


def _check_before_start(spec: AttemptSpec) -> None:
    """Raise for the problems that can be found before any step acts on the site."""
    if len(spec.work.all_steps) > spec.limits.steps:
        raise failures.limit_exceeded("steps", spec.limits.steps, f"The job has {len(spec.work.all_steps)} steps")
    for work in spec.works:
        if unknown := sorted(work.secret_names - spec.secrets.keys()):
            raise failures.unknown_secret(unknown[0])
        check_seeds(spec.secrets, work)
    if "trace" in spec.work.diagnostics and (spec.session is not None or spec.secrets):
        raise JobFailed(TRACE_REFUSED)


class _AttemptRunner:
    def __init__(
        self,
        chromium: Chromium,
        spec: AttemptSpec,
        job_context: JobContext,
        builder: OutcomeBuilder,
        hooks: AttemptHooks,
    ) -> None:
        self._chromium = chromium
        self._spec = spec
        self._job_context = job_context
        self._hooks = hooks
        self._timeouts = Timeouts(spec.timeout_s)
        self._gate = job_context.gate
        self._builder, self._outcome = builder, builder.outcome
        self._monitor = NetworkMonitor(spec, job_context.gate, builder)
        self._diagnostics = DiagnosticsCollector(spec, self._monitor, builder)
        self._suspect_kill: SuspectKill | None = None
        self._tabs: Tabs | None = None
        self._playwright = JobPlaywright(job_context.playwright) if job_context.playwright else None
        self._executor: Executor | None = None
        """Set once the context is ready, and a site may run in it."""
        self._session: storage_state.SessionStore | None = None
        self._inflight: InflightRequests | None = None
        self._gate_shutdown: asyncio.Task[None] | None = None
        self._is_responsive = True
        self._is_playwright_lost = False
        self._services: service_crashes.RunningServices = {}
        self._refused_forks = count_refused_forks()

    async def run(self, lease: LocalLease, pool: ContextPool | None) -> None:
        self._outcome.is_warm, is_reusable = self._job_context.job_count > 0, False
        self._job_context.job_count += 1
        self._outcome.traffic = self._gate.traffic
        self._outcome.timings_ms = dict.fromkeys(("context", "navigation", "work", "close"), 0)
        try:
            try:
                if failure := await self._work_until_ended(lease):
                    self._builder.fail(self._executor.classify_failure(failure) if self._executor else failure)
            finally:
                if self._playwright:
                    await self._playwright.finish(self._is_responsive and not self._is_playwright_lost)
            with self._builder.timed("close"):
                await self._save_session()
            if not self._outcome.failure:
                self._hooks.before_close(self._outcome)
                is_reusable = not (self._outcome.left_running or self._outcome.session_uncertain)
        finally:
            self._gate.shut()
            lease.enter(ContextPhase.CLOSING)
            if not (is_reusable and pool is not None and pool.warm.keep(self._job_context, self._spec)):
                with self._builder.timed("close"):
                    within_s = CLOSE_S if self._is_responsive else CANCEL_S
                    self._outcome.closed = await self._job_context.close(within_s, self._suspect_kill)
        if self._suspect_kill and self._executor:
            verdict = await renderer_crashes.wait_for_verdict(self._suspect_kill)
            self._builder.fail(self._executor.add_step_number(verdict))

    async def _work(self, lease: LocalLease) -> None:
        codes = OneTimeCodes(self._spec.secrets, self._hooks.claim_code, self._timeouts)
        lease.enter(ContextPhase.STARTING)
        self._gate.admit(lease)
        with self._builder.timed("context"):
            self._tabs = tabs = Tabs(await self._job_context.wait_until_open(), self._spec, self._monitor)
            self._executor = await self._prepare(RunningJob(self._spec, self._builder, tabs, self._timeouts, codes))
        lease.enter(ContextPhase.ACTIVE)
        await self._executor.run()
        tabs.page_monitor.check_pages()
        self._monitor.check_denials()

    async def _prepare(self, job: RunningJob) -> Executor:
        """Set the context up for this job, and return the job's executor."""
        tabs = job.tabs
        tabs.context.on("crash", lambda _: self._monitor.abort(failures.PAGE_CRASHED))
        tabs.context.on("close", lambda: self._monitor.abort(failures.BROWSER_LOST))
        self._services = await self._chromium.crashes.services.list_running()
        if job.spec.reuse:
            self._job_context.watch_for_reuse(tabs.context)
        if job.spec.session is not None:
            self._session = storage_state.SessionStore(tabs, job.spec.session, self._builder)
            await self._session.load()
            self._inflight = InflightRequests(tabs)
        await tabs.apply_job_options()
        await self._job_context.cache.bypass(tabs, job.spec.work)
        await self._diagnostics.start(tabs.context)
        if self._playwright:
            return await self._playwright.start(job, self._hooks.before_login)
        if not isinstance(job.spec.work.output, Screenshot):
            reduce_paint_scale(tabs.first.page)
        return CaptureExecutor(job, tabs.first)

    async def _work_until_ended(self, lease: LocalLease) -> Failure | None:
        """Run the job until it finishes, is aborted, loses its lease or times out. Return its failure, if any."""
        ended, work = asyncio.create_task(lease.ended()), asyncio.create_task(self._work(lease))
        aborted, polling = self._monitor.aborted, asyncio.create_task(self._poll_host_faults())
        done: set[asyncio.Future[Any]] = set()
        try:
            while not done and (left_s := self._timeouts.job_seconds_left) > 0:  # the timeout may be extended
                done, _ = await asyncio.wait(
                    (ended, work, aborted), timeout=left_s, return_when=asyncio.FIRST_COMPLETED
                )
        finally:
            polling.cancel()
            ended.cancel()
            work.cancel()
            self._monitor.stop()
            self._diagnostics.stop()
            if self._inflight and self._executor:
                self._gate_shutdown = asyncio.create_task(self._shut_gate_after(self._inflight, lease))
            else:
                self._gate.shut()
        if work in done and not work.exception() and not aborted.done() and not lease.lapsed:
            return self._find_unreported_host_fault()
        # Find the cause now, before the page reacts to its gate being shut.
        reason = aborted.result() if aborted.done() else None
        overdue = asyncio.ensure_future(self._build_timeout_failure()) if not done else None
        await asyncio.wait([work], timeout=CANCEL_S)
        error = work.exception() if work.done() and not work.cancelled() else None
        if ended in done:
            return ended.result()
        if lease.lapsed:
            return await lease.ended()
        failure = await self._find_cause(overdue or asyncio.sleep(0, reason), error)
        return self._executor.add_step_number(failure) if self._executor else failure

    async def _find_cause(self, known: Awaitable[Failure | None], error: BaseException | None) -> Failure:
        """Return why the job failed. A lost process or a fault of the host explains whatever else went wrong."""
        is_playwright_lost = self._playwright.attachment.is_lost() if self._playwright else asyncio.sleep(0, False)
        self._is_responsive, self._is_playwright_lost, failure, _ = await asyncio.gather(
            self._chromium.ping(), is_playwright_lost, known, self._take_failure_screenshot()
        )
        if not self._is_responsive:
            failure = failures.BROWSER_LOST
        elif self._has_crashed:
            failure = self._find_crash_cause()
        elif self._is_playwright_lost:
            failure, self._outcome.login_failed = failures.PLAYWRIGHT_LOST, False
        failure = failure or self._classify_error(error)
        may_hide_fault = failure.kind in _MAY_HIDE_HOST_FAULT or failure == failures.PLAYWRIGHT_LOST
        if may_hide_fault and (fault := self._find_unreported_host_fault()):
            failure, self._suspect_kill = fault, None
            self._outcome.login_failed = False
        self._outcome.playwright_lost = failure == failures.PLAYWRIGHT_LOST
        return failure

    @property
    def _has_crashed(self) -> bool:
        return bool(self._tabs and self._tabs.context.crashed_target_ids)

    async def _poll_host_faults(self) -> None:
        """Abort the job on a host fault, or a page whose frame could not start would load until its timeout."""
        while True:
            await asyncio.sleep(_HOST_POLL_S)
            if fault := self._find_unreported_host_fault():
                self._monitor.abort(fault)

    def _find_unreported_host_fault(self) -> Failure | None:
        """Return a host fault that no event reports. It may be why the job failed, or have left its page incomplete."""
        # Chromium continues without a frame, worker or thread that cannot start, or else its renderer crashes.
        if count_refused_forks() > self._refused_forks:
            return host_faults.OUT_OF_PROCESSES
        # A page that takes too much memory can bring a service down with it.
        return None if self._has_crashed else service_crashes.find_crash(self._services)

    def _find_crash_cause(self) -> Failure:
        if not (self._executor and self._tabs):  # no site has run yet
            return failures.RENDERER_KILLED
        if isinstance(cause := self._chromium.crashes.find_cause(self._tabs.context), Failure):
            return cause
        self._suspect_kill = cause
        return failures.PAGE_CRASHED

    async def _shut_gate_after(self, inflight: InflightRequests, lease: LocalLease) -> None:
        try:
            storage_state.warn_unfinished_requests(self._builder, await inflight.wait(lease))
        finally:
            self._gate.shut()

    async def _build_timeout_failure(self) -> Failure:
        summary = f"The job took more than {self._spec.timeout_s:g} s"
        if self._executor:
            return await self._executor.build_timeout_failure("timeout", summary)
        message = f"{summary}, and its context had not opened."
        if self._spec.timeout_s < PING_S:  # too short a time to blame the browser
            return Failure(ErrorKind.TIMEOUT, "timeout", message)
        if self._playwright and self._playwright.attachment.is_waiting_for_driver:
            return failures.PLAYWRIGHT_LOST
        return Failure(ErrorKind.INFRASTRUCTURE, "context_failed", message)

    def _classify_error(self, error: BaseException | None) -> Failure:
        if fault := host_faults.from_exception(error):
            return fault
        is_closed = self._executor and self._executor.tab.page.is_closed
        # A function may have closed its page while failing.
        if isinstance(error, JobFailed) and (self._spec.function or not is_closed):
            return error.failure
        if isinstance(error, BrowserError | JobFailed) and is_closed:
            return failures.PAGE_CLOSED
        if not isinstance(error, BrowserError):
            logger.error("The attempt failed with an unexpected error", exc_info=error)
            return _INTERNAL_ERROR
        if self._executor:
            return Failure(ErrorKind.APPLICATION, "page_failed", error.message)
        if (error.refused_method or "").startswith(_APPLY_PROFILE_OR_COOKIES):
            return failures.context_refused(error.message).failure
        return Failure(ErrorKind.INFRASTRUCTURE, "context_failed", f"The job's context did not open: {error.message}")

    async def _take_failure_screenshot(self) -> None:
        if self._executor and self._executor.tab.url.startswith("http") and not self._has_crashed:
            with contextlib.suppress(BrowserError, JobFailed, TimeoutError):
                async with asyncio.timeout(_FAILURE_SCREENSHOT_S):
                    tab = self._executor.tab
                    image = await Screenshotter(tab, self._builder, PageAdjuster(tab)).take_immediately()
                    self._builder.add_failure_capture(image)

    async def _save_session(self) -> None:
        if not (self._session and self._executor and self._gate_shutdown):
            return
        await self._gate_shutdown
        if self._is_responsive and not service_crashes.network_service_exited(self._services):
            await self._session.save(self._executor.used_tabs)
        else:
            storage_state.warn_not_saved(self._builder)

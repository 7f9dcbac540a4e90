"""Runs one attempt, from opening its gate to closing its context."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Iterator
from functools import partial

from playwright.async_api import Error as PlaywrightError

from apps.browser import failures
from apps.browser.chromium import renderer_crashes, service_crashes
from apps.browser.chromium.launch import PING_S, Chromium
from apps.browser.chromium.memory_watchdog import SuspectKill
from apps.browser.diagnostics.collector import DiagnosticsCollector
from apps.browser.diagnostics.traces import Trace
from apps.browser.execution.context_pool import ContextPool
from apps.browser.execution.job_context import CLOSE_S, ContextKey, JobContext
from apps.browser.login import inflight_requests, storage_state
from apps.browser.login.relogin import ReloginHandler
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page import interception
from apps.browser.page.network_monitor import NetworkMonitor
from apps.browser.page.tab import Tab
from apps.browser.steps.runner import PageCheck, StepRunner
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.core.local_lease import ContextPhase, LocalLease
from apps.jobspec.attempt import AttemptSpec
from apps.jobspec.outcome import TRACE_REFUSED, AttemptOutcome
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


async def run_attempt(
    chromium: Chromium, spec: AttemptSpec, lease: LocalLease, pool: ContextPool | None = None
) -> AttemptOutcome:
    """Run an attempt. Never raises, and returns within `spec.timeout_s + GRACE_S`."""
    builder = OutcomeBuilder(spec)
    chromium.jobs += 1
    try:
        _check_before_start(spec)
        job_context = pool.take(spec) if pool is not None else None
        job_context = job_context or JobContext(chromium, ContextKey.for_attempt(spec), spec.session)
        await _AttemptRunner(chromium, spec, job_context, builder).run(lease)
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
    needed = spec.work.secret_names | (spec.login.work.secret_names if spec.login else set())
    if unknown := sorted(needed - spec.secrets.keys()):
        raise failures.unknown_secret(unknown[0])
    if "trace" in spec.work.diagnostics and (spec.session is not None or spec.secrets):
        raise JobFailed(TRACE_REFUSED)


class _AttemptRunner:
    def __init__(self, chromium: Chromium, spec: AttemptSpec, job_context: JobContext, builder: OutcomeBuilder) -> None:
        self._chromium = chromium
        self._spec = spec
        self._job_context = job_context
        self._gate = job_context.gate
        self._builder, self._outcome = builder, builder.outcome
        self._monitor = NetworkMonitor(spec, job_context.gate, builder)
        self._diagnostics = DiagnosticsCollector(spec, self._monitor, builder)
        self._trace = Trace(chromium.folder, builder) if "trace" in spec.work.diagnostics else None
        self._suspect_kill: SuspectKill | None = None
        self._job_runner: StepRunner | None = None
        self._relogin: ReloginHandler | None = None
        self._inflight: inflight_requests.InflightRequests | None = None
        self._gate_shutdown: asyncio.Task[None] | None = None
        self._is_responsive = True
        self._services: service_crashes.RunningServices = {}
        self._refused_forks = count_refused_forks()

    async def run(self, lease: LocalLease) -> None:
        self._outcome.traffic = self._gate.traffic
        self._outcome.timings_ms = dict.fromkeys(("context", "navigation", "work", "close"), 0)
        try:
            if failure := await self._work_until_ended(lease):
                self._builder.fail(self._relogin.classify_failure(failure) if self._relogin else failure)
            if self._spec.session is not None and self._runner:
                with self._timed("close"):
                    if self._gate_shutdown:
                        await self._gate_shutdown
                    await self._save_session(self._runner, self._spec.session)
            if self._trace:
                await self._trace.save(self._is_responsive)
            if self._spec.before_close and not self._outcome.failure:
                self._spec.before_close(self._outcome)
        finally:
            self._gate.shut()
            if self._inflight:
                self._inflight.release()
            lease.enter(ContextPhase.CLOSING)
            with self._timed("close"):
                within_s = CLOSE_S if self._is_responsive else CANCEL_S
                self._outcome.closed = await self._job_context.close(within_s, self._suspect_kill)
                if self._trace:
                    await self._trace.remove()
        if self._suspect_kill and self._runner:
            verdict = await renderer_crashes.wait_for_verdict(self._suspect_kill)
            self._builder.fail(self._runner.add_step_number(verdict))

    async def _work_until_ended(self, lease: LocalLease) -> Failure | None:
        """Run the job until it finishes, is aborted, loses its lease or times out. Return its failure, if any."""
        ended, work = asyncio.create_task(lease.ended()), asyncio.create_task(self._work(lease))
        aborted, polling = self._monitor.aborted, asyncio.create_task(self._poll_host_faults())
        try:
            done, _ = await asyncio.wait(
                (ended, work, aborted), timeout=self._spec.timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            polling.cancel()
            ended.cancel()
            work.cancel()
            self._monitor.stop()
            self._diagnostics.stop()
            if self._inflight and self._runner:
                self._gate_shutdown = asyncio.create_task(self._shut_gate_after(self._inflight, lease))
            else:
                self._gate.shut()
        if work in done and not work.exception() and aborted not in done and not lease.lapsed:
            return self._find_unreported_host_fault()
        # Find the cause now, before the page reacts to its gate being shut.
        overdue = asyncio.ensure_future(self._build_timeout_failure()) if not done else None
        await asyncio.wait([work], timeout=CANCEL_S)
        error = work.exception() if work.done() and not work.cancelled() else None
        if ended in done:
            return ended.result()
        if lease.lapsed:
            return await lease.ended()
        cause = overdue or asyncio.sleep(0, aborted.result() if aborted in done else self._classify_error(error))
        self._is_responsive, failure, _ = await asyncio.gather(
            self._chromium.ping(), cause, self._take_failure_screenshot()
        )
        if not self._is_responsive:
            failure = failures.BROWSER_LOST
        elif self._monitor.crashed:
            failure = await self._find_crash_cause()
        if failure.kind in _MAY_HIDE_HOST_FAULT and (fault := self._find_unreported_host_fault()):
            failure, self._suspect_kill = fault, None
            self._outcome.login_failed = False
        return self._runner.add_step_number(failure) if self._runner else failure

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
        return None if self._monitor.crashed else service_crashes.find_crash(self._services)

    async def _find_crash_cause(self) -> Failure:
        if not self._runner:  # no site has run yet
            return failures.RENDERER_KILLED
        if isinstance(cause := await self._chromium.crashes.find_cause(self._runner.tabs[0].session), Failure):
            return cause
        self._suspect_kill = cause
        return failures.PAGE_CRASHED

    async def _work(self, lease: LocalLease) -> None:
        spec, monitor = self._spec, self._monitor
        lease.enter(ContextPhase.STARTING)
        self._gate.admit(lease)
        with self._timed("context"):
            blank = await self._job_context.page()
            context = blank.page.context
            self._services = await self._chromium.crashes.services.list_running()
            monitor.start(context)
            if spec.session is not None:
                self._inflight = inflight_requests.InflightRequests(context)
            await interception.prepare_context(context, spec, monitor)
            self._diagnostics.start(context)
            if self._trace:
                await self._trace.start(context)
            tab = await Tab.from_blank(blank, spec, monitor)
            await storage_state.load_session(tab, spec.session or {})
        lease.enter(ContextPhase.ACTIVE)
        if not spec.login:
            await self._run_steps(tab, None)
            return
        self._relogin = ReloginHandler(spec.login, tab, spec, self._builder)
        await self._relogin.run(partial(self._run_steps, tab))

    @property
    def _runner(self) -> StepRunner | None:
        return self._relogin.runner if self._relogin else self._job_runner

    async def _run_steps(self, tab: Tab, check_page: PageCheck | None) -> None:
        self._job_runner = runner = StepRunner(tab, self._spec, self._builder, check_page)
        if self._relogin:
            self._relogin.runner = runner
        with self._timed("navigation"):
            await runner.open()
        with self._timed("work"):
            await runner.run_steps()
            await runner.capture_output()
            if any(tab.opened_windows for tab in runner.tabs):
                await self._count_windows(runner.tab)
            self._monitor.check_denials()

    async def _count_windows(self, tab: Tab) -> None:
        """Check the limit on pages. Playwright reports a window only once it has a document, which may be too late."""
        pages = await renderer_crashes.list_context_targets(tab.session, self._chromium.session, "page")
        self._monitor.check_pages(len(pages))

    async def _shut_gate_after(self, inflight: inflight_requests.InflightRequests, lease: LocalLease) -> None:
        try:
            storage_state.warn_unfinished_requests(self._builder, await inflight.wait(lease))
        finally:
            self._gate.shut()

    async def _build_timeout_failure(self) -> Failure:
        summary = f"The job took more than {self._spec.timeout_s:g} s"
        if self._runner:
            return await self._runner.build_timeout_failure("timeout", summary)
        message = f"{summary}, and its context had not opened."
        if self._spec.timeout_s < PING_S:  # too short a time to blame the browser
            return Failure(ErrorKind.TIMEOUT, "timeout", message)
        return Failure(ErrorKind.INFRASTRUCTURE, "context_failed", message)

    def _classify_error(self, error: BaseException | None) -> Failure:
        if fault := host_faults.from_exception(error):
            return fault
        is_closed = self._runner and self._runner.tab.page.is_closed()
        # A function may have closed its page while failing.
        if isinstance(error, JobFailed) and (self._spec.function or not is_closed):
            return error.failure
        if isinstance(error, PlaywrightError | JobFailed) and is_closed:
            return failures.PAGE_CLOSED
        if not isinstance(error, PlaywrightError):
            logger.error("The attempt failed with an unexpected error", exc_info=error)
            return _INTERNAL_ERROR
        message = failures.get_error_message(error)
        if self._runner:
            return Failure(ErrorKind.APPLICATION, "page_failed", message)
        if re.search("storage state|cookie|storageState|timezone|locale|geolocation", message, re.I):
            message = f"The profile, session or cookies are not valid: {message}"
            return Failure(ErrorKind.APPLICATION, "context_refused", message)
        return Failure(ErrorKind.INFRASTRUCTURE, "context_failed", f"The job's context did not open: {message}")

    async def _take_failure_screenshot(self) -> None:
        if self._runner and self._runner.tab.url.startswith("http") and not self._monitor.crashed:
            with contextlib.suppress(PlaywrightError, JobFailed, TimeoutError):
                async with asyncio.timeout(_FAILURE_SCREENSHOT_S):
                    image = await self._runner.screenshotter.take_immediately(self._runner.tab)
                    self._builder.add_failure_capture(image)

    async def _save_session(self, runner: StepRunner, last: storage_state.StoredSession) -> None:
        if self._is_responsive and not service_crashes.network_service_exited(self._services):
            await storage_state.save_session(runner.tabs[0].page.context, runner.tabs, last, self._builder)
        else:
            storage_state.warn_not_saved(self._builder)

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began, timings = time.monotonic(), self._outcome.timings_ms
        try:
            yield
        finally:
            timings[phase] = round(timings[phase] + (time.monotonic() - began) * 1000, 1)

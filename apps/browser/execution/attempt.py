"""One attempt at a job, from opening its gate to closing its context."""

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
from apps.browser.diagnostics import traces
from apps.browser.diagnostics.collector import DiagnosticsCollector
from apps.browser.execution.context_pool import ContextPool
from apps.browser.execution.job_context import CLOSE_S, ContextKey, JobContext
from apps.browser.login import inflight_requests, storage_state
from apps.browser.login.relogin import ReloginHandler
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page import interception
from apps.browser.page.network_monitor import NetworkMonitor
from apps.browser.page.tab import Tab
from apps.browser.steps.runner import PageCheck, StepRunner
from apps.core.failures import TRACE_REFUSED, AttemptOutcome, ErrorKind, Failure, JobFailed
from apps.core.local_lease import ContextPhase, LocalLease
from apps.jobspec.attempt import AttemptSpec, get_effective_device
from apps.machine import host_faults
from apps.machine.resources import count_refused_forks

logger = logging.getLogger(__name__)

_CANCEL_S = 1
_FAILURE_SCREENSHOT_S = 4
_HOST_POLL_S = 1
MAX_CLEANUP_S = (
    max(_CANCEL_S + PING_S, inflight_requests.WAIT_S)
    + max(storage_state.SAVE_S, traces.SAVE_S)
    + renderer_crashes.HOLD_S
    + CLOSE_S
)
"""It must fit in `order.GRACE_S`."""

_INTERNAL_ERROR = Failure(
    ErrorKind.INFRASTRUCTURE, "internal_error", "Loadline failed; the worker's log has the cause."
)
_MAY_HIDE_HOST_FAULT = (ErrorKind.APPLICATION, ErrorKind.TIMEOUT, ErrorKind.NETWORK)


async def run_attempt(
    chromium: Chromium, order: AttemptSpec, permit: LocalLease, ahead: ContextPool | None = None
) -> AttemptOutcome:
    """Raises nothing, and returns within `order.timeout_s + GRACE_S`."""
    report = OutcomeBuilder(order)
    chromium.jobs += 1
    try:
        _check_before_start(order)
        fresh = (ahead.take(order) if ahead is not None else None) or JobContext(
            chromium, ContextKey.of(order), order.session
        )
        await _AttemptRunner(chromium, order, fresh, report).run(permit)
    except JobFailed as error:
        report.fail(error.failure)
    except Exception as error:
        logger.exception("A job could not be run")
        report.fail(host_faults.from_exception(error) or _INTERNAL_ERROR)
    finally:
        chromium.jobs -= 1
    if report.outcome.failure:
        report.outcome.captures = [capture for capture in report.outcome.captures if not capture.is_output]
    return report.outcome


def _check_before_start(order: AttemptSpec) -> None:
    """Found out before the first step can act on the site."""
    if len(order.work.all_steps) > order.limits.steps:
        raise failures.limit_exceeded("steps", order.limits.steps, f"The job has {len(order.work.all_steps)} steps")
    needed = order.work.secret_names | (order.login.work.secret_names if order.login else set())
    if unknown := sorted(needed - order.secrets.keys()):
        raise failures.job_failed("unknown_secret", f"The job's identity has no secret named `{unknown[0]}`.")
    if "trace" in order.work.diagnostics and (order.session is not None or order.secrets):
        raise JobFailed(TRACE_REFUSED)


class _AttemptRunner:
    def __init__(self, chromium: Chromium, order: AttemptSpec, fresh: JobContext, report: OutcomeBuilder) -> None:
        self._chromium = chromium
        self._order = order
        self._fresh = fresh
        self._gate = fresh.gate
        self._report = report
        self._watch = NetworkMonitor(order, fresh.gate, report)
        self._diagnostics = DiagnosticsCollector(order, self._watch, report, chromium.folder)
        self._suspect_kill: SuspectKill | None = None
        self._own_visit: StepRunner | None = None
        self._relogin: ReloginHandler | None = None
        self._inflight: inflight_requests.InflightRequests | None = None
        self._gate_shutdown: asyncio.Task[None] | None = None
        self._browser_answers = True
        self._services: service_crashes.RunningServices = {}
        self._refused_forks = count_refused_forks()

    async def run(self, permit: LocalLease) -> None:
        self._report.outcome.traffic = self._gate.traffic
        self._report.outcome.timings_ms = dict.fromkeys(("context", "navigation", "work", "close"), 0)
        try:
            if failure := await self._work_until_ended(permit):
                self._report.fail(self._relogin.classify_failure(failure) if self._relogin else failure)
            if self._order.session is not None and self._visit:
                with self._timed("close"):
                    if self._gate_shutdown:
                        await self._gate_shutdown
                    await self._save_session(self._visit, self._order.session)
            await self._diagnostics.save_trace(self._browser_answers)
            if self._order.before_close and not self._report.outcome.failure:
                self._order.before_close(self._report.outcome)
        finally:
            self._gate.shut()
            if self._inflight:
                self._inflight.release()
            permit.enter(ContextPhase.CLOSING)
            with self._timed("close"):
                within_s = CLOSE_S if self._browser_answers else _CANCEL_S
                self._report.outcome.closed = await self._fresh.close(within_s, self._suspect_kill)
                await self._diagnostics.clean_up()
        if self._suspect_kill and self._visit:
            self._report.fail(self._visit.add_step_number(await renderer_crashes.wait_for_verdict(self._suspect_kill)))

    async def _work_until_ended(self, permit: LocalLease) -> Failure | None:
        ended, work = asyncio.create_task(permit.ended()), asyncio.create_task(self._work(permit))
        aborted, polling = self._watch.aborted, asyncio.create_task(self._poll_host_faults())
        try:
            done, _ = await asyncio.wait(
                (ended, work, aborted), timeout=self._order.timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            polling.cancel()
            ended.cancel()
            work.cancel()
            self._watch.stop()
            self._diagnostics.stop()
            if self._inflight and self._visit:
                self._gate_shutdown = asyncio.create_task(self._shut_gate_after(self._inflight, permit))
            else:
                self._gate.shut()
        if work in done and not work.exception() and aborted not in done and not permit.lapsed:
            return self._find_unreported_host_fault()
        # Read now: what the page does once its gate is shut is not the cause.
        overdue = asyncio.ensure_future(self._build_timeout_failure()) if not done else None
        await asyncio.wait([work], timeout=_CANCEL_S)
        error = work.exception() if work.done() and not work.cancelled() else None
        if ended in done:
            return ended.result()
        if permit.lapsed:
            return await permit.ended()
        cause = overdue or _as_coroutine(aborted.result() if aborted in done else self._classify_error(error))
        self._browser_answers, failure, _ = await asyncio.gather(
            self._chromium.ping(), cause, self._take_failure_screenshot()
        )
        if not self._browser_answers:
            failure = failures.BROWSER_LOST
        elif self._watch.crashed:
            failure = await self._find_crash_cause()
        if failure.kind in _MAY_HIDE_HOST_FAULT and (fault := self._find_unreported_host_fault()):
            failure, self._suspect_kill = fault, None
            self._report.outcome.login_failed = False
        return self._visit.add_step_number(failure) if self._visit else failure

    async def _poll_host_faults(self) -> None:
        """Abort the job on a host fault, or a page whose frame could not start would load until its timeout."""
        while True:
            await asyncio.sleep(_HOST_POLL_S)
            if fault := self._find_unreported_host_fault():
                self._watch.abort(fault)

    def _find_unreported_host_fault(self) -> Failure | None:
        """Return a host fault that no event reports. It may be why the job failed, or have left its page incomplete."""
        # Chromium does without a frame, worker or thread that cannot start, or else its renderer crashes.
        if count_refused_forks() > self._refused_forks:
            return host_faults.OUT_OF_PROCESSES
        # A page that takes too much memory can bring a service down with it.
        return None if self._watch.crashed else service_crashes.find_crash(self._services)

    async def _find_crash_cause(self) -> Failure:
        if not self._visit:  # nothing of the site's has run yet
            return failures.RENDERER_KILLED
        if isinstance(cause := await self._chromium.crashes.find_cause(self._visit.tabs[0].session), Failure):
            return cause
        self._suspect_kill = cause
        return failures.PAGE_CRASHED

    async def _work(self, permit: LocalLease) -> None:
        order, watch = self._order, self._watch
        permit.enter(ContextPhase.STARTING)
        self._gate.admit(permit)
        with self._timed("context"):
            blank = await self._fresh.page()
            context = blank.page.context
            self._services = await self._chromium.crashes.services.list_running()
            watch.start(context)
            if order.session is not None:
                self._inflight = inflight_requests.InflightRequests(context)
            await interception.prepare_context(context, order, watch)
            await self._diagnostics.start(context)
            tab = await Tab.from_blank(blank, order, watch)
            await storage_state.load_session(tab, order.session or {})
        permit.enter(ContextPhase.ACTIVE)
        if not order.login:
            await self._run_steps(tab, None)
            return
        self._relogin = ReloginHandler(
            order.login, StepRunner(tab, order, get_effective_device(order), self._report), order, self._report
        )
        await self._relogin.run(partial(self._run_steps, tab))

    @property
    def _visit(self) -> StepRunner | None:
        return self._relogin.visit if self._relogin else self._own_visit

    async def _run_steps(self, tab: Tab, look: PageCheck | None) -> None:
        self._own_visit = visit = StepRunner(tab, self._order, get_effective_device(self._order), self._report, look)
        if self._relogin:
            self._relogin.visit = visit
        with self._timed("navigation"):
            await visit.open()
        with self._timed("work"):
            await visit.run_steps()
            await visit.capture_output()
            if any(tab.opened_windows for tab in visit.tabs):
                await self._count_windows(visit.tab)
            self._watch.check_denials()

    async def _count_windows(self, tab: Tab) -> None:
        """Playwright tells of a window only once it has a document, which may be after the job is done."""
        self._watch.check_pages(
            len(await renderer_crashes.list_context_targets(tab.session, self._chromium.session, "page"))
        )

    async def _shut_gate_after(self, expected: inflight_requests.InflightRequests, permit: LocalLease) -> None:
        try:
            storage_state.warn_unfinished_requests(self._report, await expected.wait(permit))
        finally:
            self._gate.shut()

    async def _build_timeout_failure(self) -> Failure:
        what = f"The job took more than {self._order.timeout_s:g} s"
        if self._visit:
            return await self._visit.build_timeout_failure("timeout", what)
        message = f"{what}, and its context had not opened."
        if self._order.timeout_s < PING_S:  # too short a time to blame the browser
            return Failure(ErrorKind.TIMEOUT, "timeout", message)
        return Failure(ErrorKind.INFRASTRUCTURE, "context_failed", message)

    def _classify_error(self, error: BaseException | None) -> Failure:
        if fault := host_faults.from_exception(error):
            return fault
        if isinstance(error, JobFailed) and self._order.function:  # which may have closed its page on the way out
            return error.failure
        if isinstance(error, PlaywrightError | JobFailed) and self._visit and self._visit.tab.page.is_closed():
            return failures.PAGE_CLOSED
        if isinstance(error, JobFailed):
            return error.failure
        if not isinstance(error, PlaywrightError):
            logger.error("A job failed unexpectedly", exc_info=error)
            return _INTERNAL_ERROR
        message = failures.get_error_message(error)
        if self._visit:
            return Failure(ErrorKind.APPLICATION, "page_failed", message)
        if re.search("storage state|cookie|storageState|timezone|locale|geolocation", message, re.I):
            return Failure(
                ErrorKind.APPLICATION, "context_refused", f"The profile, session or cookies are not valid: {message}"
            )
        return Failure(ErrorKind.INFRASTRUCTURE, "context_failed", f"The job's context did not open: {message}")

    async def _take_failure_screenshot(self) -> None:
        if self._visit and self._visit.tab.url.startswith("http") and not self._watch.crashed:
            with contextlib.suppress(PlaywrightError, JobFailed, TimeoutError):
                async with asyncio.timeout(_FAILURE_SCREENSHOT_S):
                    self._report.add_failure_capture(await self._visit.screenshotter.take_immediately(self._visit.tab))

    async def _save_session(self, visit: StepRunner, last: storage_state.StoredSession) -> None:
        if self._browser_answers and not service_crashes.network_service_exited(self._services):
            await storage_state.save_session(visit.tabs[0].page.context, visit.tabs, last, self._report)
        else:
            storage_state.warn_not_saved(self._report)

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began, timings = time.monotonic(), self._report.outcome.timings_ms
        try:
            yield
        finally:
            timings[phase] = round(timings[phase] + (time.monotonic() - began) * 1000, 1)


async def _as_coroutine(failure: Failure) -> Failure:
    return failure

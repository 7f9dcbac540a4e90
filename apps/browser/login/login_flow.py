"""Runs a class's login steps once, on a job's own page and under its lease."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from apps.browser.automation.attachment import PlaywrightAttachment, Window
from apps.browser.executors.base import RunningJob
from apps.browser.executors.selection import get_attached_executor
from apps.browser.login import checks
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.recorder.windows import restore_device
from apps.core.failures import ErrorKind, Failure
from apps.jobspec import steps
from apps.jobspec.attempt import get_effective_device
from apps.jobspec.login import Login
from apps.jobspec.recording import RecordedChange, RecordedStep
from apps.jobspec.steps import Step
from apps.machine import sandbox

RESPONSE_S = 10
"""A site has this long to accept a login."""
REJECTION_S = 3
"""After its response, the site has this long to show that the login was accepted."""
_QUIET_S = 0.3
_REQUEST_TYPES = ("document", "xhr", "fetch")
_STEP_FAILURE_CODES = ("step_failed", "step_timeout", "expectation_failed", "script_error")
_INTERRUPTED_CODES = ("timeout", "cancelled", "page_crashed", sandbox.UNAVAILABLE)


class _AlreadyLoggedIn(Exception):
    pass


class LoginFlow:
    def __init__(
        self,
        login: Login,
        job: RunningJob,
        playwright: PlaywrightAttachment,
        window: Window,
        before_submit: Callable[[], Awaitable[None]],
    ) -> None:
        spec = job.spec
        self._login, self._window, self._tab, self._spec = login, window, window.tab, spec
        self._before_submit = before_submit
        self._submitted_at: float | None = None
        self._has_typed = False
        # A separate outcome: what a login reads is not for the submitter, and a login is safe to repeat.
        login_spec = replace(spec, work=login.work, device=get_effective_device(spec), bundle=None, function="")
        login_job = replace(job, spec=login_spec, builder=OutcomeBuilder(login_spec))
        self.executor = get_attached_executor(login_spec)(login_job, playwright, window, before_step=self._before_step)

    @property
    def has_submitted(self) -> bool:
        return self._submitted_at is not None

    async def run(self) -> None:
        """Log in. Submit nothing if the login page shows that the session is still valid."""
        self._tab.monitor.is_logging_in = True
        steps_task = asyncio.create_task(self.executor.run())
        already_logged_in = asyncio.create_task(self._wait_until_already_logged_in())
        try:
            done, _ = await asyncio.wait([steps_task, already_logged_in], return_when=asyncio.FIRST_COMPLETED)
        finally:
            already_logged_in.cancel()
            if steps_task.cancel():
                await asyncio.wait([steps_task])
        if steps_task in done and not isinstance(steps_task.exception(), _AlreadyLoggedIn):
            steps_task.result()
            if not await self._is_accepted():
                raise checks.login_required("The site did not show that it had accepted it.")
        if self._login.recording:
            await restore_device(self._tab)
        self._tab.monitor.is_logging_in = False

    async def _before_step(self, step: Step | RecordedStep) -> None:
        if not step.acts:
            return
        if not self._has_typed and self._spec.session and await checks.shows_sign(self._window, self._login.logged_in):
            raise _AlreadyLoggedIn
        self._has_typed = True
        # Many sites submit their form as soon as a one-time code is complete.
        if not isinstance(step, steps.Fill | RecordedChange) or step.totp:
            if not self.has_submitted:
                await self._before_submit()
            self._submitted_at = time.monotonic()

    async def _wait_until_already_logged_in(self) -> None:
        """Return if the site redirects a valid session away from the login page, where the first step would hang."""
        login, window, away_since = self._login, self._window, time.monotonic()
        while self._spec.session and not self.executor.had_acted:
            await asyncio.sleep(checks.POLL_S)
            is_away = self._has_typed and not checks.is_same_page(window.tab.url, login.page)
            if not is_away or await checks.shows_sign(window, login.logged_out):
                away_since = time.monotonic()
            elif time.monotonic() - away_since > checks.SIGN_WAIT_S or await checks.shows_sign(window, login.logged_in):
                self._submitted_at = None
                return
        await asyncio.Event().wait()

    async def _is_accepted(self) -> bool:
        login, tab, window = self._login, self._tab, self._window
        began = responded_at = time.monotonic()
        # The page after a login need not show the `logged_in` sign, which describes `check_url`.
        sign = None if login.check_url and login.logged_out else login.logged_in
        while True:
            await tab.wait_for_document()
            now = time.monotonic()
            is_waiting = tab.monitor.pending(_REQUEST_TYPES, self._submitted_at or began)
            if is_waiting and now < began + RESPONSE_S - REJECTION_S:
                responded_at = now  # an application may hide its form while it waits, which proves nothing
            if sign:
                is_logged_in = await checks.shows_sign(window, sign)
            else:
                is_logged_in = now > responded_at + _QUIET_S and not await checks.shows_sign(window, login.logged_out)
            if is_logged_in or now > responded_at + REJECTION_S:
                return await checks.passes_check_url(window, login) if login.check_url else is_logged_in
            await asyncio.sleep(checks.POLL_S)

    def is_rejection(self, failure: Failure) -> bool:
        """Return true if another login would fail too. A job that was only interrupted has not been rejected."""
        if not self.has_submitted:
            return failure.code in _STEP_FAILURE_CODES and self._has_typed
        is_site_failure = failure.kind in (ErrorKind.APPLICATION, ErrorKind.TIMEOUT, ErrorKind.POLICY)
        return is_site_failure and failure.code not in _INTERRUPTED_CODES

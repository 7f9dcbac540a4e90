"""Keeps a job logged in: detects a lapsed session, logs in once, and restarts the job's steps."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from apps.browser.automation.attachment import PlaywrightAttachment
from apps.browser.automation.errors import translate_errors
from apps.browser.executors.attached import AttachedExecutor
from apps.browser.executors.base import RunningJob
from apps.browser.executors.selection import get_attached_executor
from apps.browser.login import checks
from apps.browser.login.checks import login_required
from apps.browser.login.login_flow import LoginFlow
from apps.browser.page.tab import Tab
from apps.core.failures import Failure, JobFailed
from apps.jobspec import steps
from apps.jobspec.artifact_files import open_content
from apps.jobspec.login import Login
from apps.jobspec.recording import RecordedStep
from apps.jobspec.steps import Step

STUCK_S = 2
"""A job that keeps waiting on a logged-out page is stopped after this long."""
_POLL_S = 0.5
_HTML_PREFIXES = (b"<!doctype html", b"<html", b"<head", b"<body", b"<title", b"<meta", b"<form", b"<script", b"<div")


class _SessionLapsed(Exception):
    def __init__(self, reason: str, *, has_acted: bool, failure: Failure | None = None) -> None:
        self.reason, self.has_acted, self.failure = reason, has_acted, failure


class LoginExecutor:
    """Runs the executor of a job whose class has a login."""

    def __init__(
        self,
        login: Login,
        job: RunningJob,
        playwright: PlaywrightAttachment,
        before_submit: Callable[[], Awaitable[None]],
    ) -> None:
        """`before_submit` is awaited before a password is sent."""
        self._login, self._job, self._spec, self._outcome = login, job, job.spec, job.builder.outcome
        self._playwright, self._window = playwright, playwright.first
        self._before_submit = before_submit
        self._active = self._create_job_executor()
        """The job's executor or the login's."""
        self._login_flow: LoginFlow | None = None
        self._has_submitted = False
        self._was_sent_to_login = False

    @property
    def tab(self) -> Tab:
        return self._active.tab

    @property
    def used_tabs(self) -> list[Tab]:
        return self._active.used_tabs

    async def run(self) -> None:
        with translate_errors():
            await self._run_logged_in()
            # A sign that could not be checked counts as not shown, so make sure that Playwright was there to check.
            await self._playwright.round_trip()

    async def build_timeout_failure(self, code: str, summary: str) -> Failure:
        return await self._active.build_timeout_failure(code, summary)

    def add_step_number(self, failure: Failure) -> Failure:
        return self._active.add_step_number(failure)

    def _create_job_executor(self) -> AttachedExecutor:
        return get_attached_executor(self._spec)(self._job, self._playwright, self._window, self._check_page)

    async def _run_logged_in(self) -> None:
        login = self._login
        if self._spec.is_session_in_doubt or not await self._passes_check():
            await self._log_in()
        try:
            try:
                await self._run_until_logged_out()
            except _SessionLapsed as lapsed:
                if lapsed.has_acted or self._has_submitted:
                    raise
                self._outcome.result, self._outcome.captures, self._outcome.acted = {}, [], False
                await self._log_in()
                await self._run_until_logged_out()
        except _SessionLapsed as lapsed:
            raise self._to_job_failure(lapsed) from None
        self._outcome.logged_in = self._has_submitted
        # The job's own pages could not have shown a lapse, so check now.
        if (self._spec.function or not login.logged_out) and not await self._passes_check():
            raise login_required("The session lapsed while the job ran, so what it captured may be the login page.")

    async def _passes_check(self) -> bool:
        if not self._login.check_url:
            return True
        if self._window.tab.page.is_closed:  # the class's function closed it
            self._window = await self._playwright.get_window(await self._playwright.context.new_page())
        self._job.tabs.monitor.is_logging_in = True
        try:
            async with self._job.tabs.script_execution.enabled(self._window.tab):
                return await checks.passes_check_url(self._window, self._login)
        finally:
            self._job.tabs.monitor.is_logging_in = False

    async def _log_in(self) -> None:
        login_flow = LoginFlow(self._login, self._job, self._playwright, self._window, self._before_submit)
        self._login_flow, self._active = login_flow, login_flow.executor
        # A login that failed because one job has `javascript: false` would lock the identity for every job.
        async with self._job.tabs.script_execution.enabled(self._window.tab):
            await login_flow.run()
        self._login_flow, self._has_submitted = None, login_flow.has_submitted
        # That the form has gone proves little. Without another sign, the job's own page must confirm the login.
        self._outcome.logged_in = self._has_submitted and bool(self._login.logged_in or self._login.check_url)

    def _to_job_failure(self, lapsed: _SessionLapsed) -> JobFailed:
        if lapsed.has_acted:
            self._outcome.logged_in = self._has_submitted
            return login_required(
                f"The session lapsed after the job had acted, so it did not start again. {lapsed.reason}"
            )
        # The submitter chose the page, so only a redirect back to the login page counts against the account.
        self._outcome.login_failed = self._has_submitted and self._was_sent_to_login and not self._outcome.logged_in
        if lapsed.failure and lapsed.failure.status != 401:
            self._outcome.logged_in = self._has_submitted
            return JobFailed(lapsed.failure)  # the account may not see that page
        return login_required(f"The page is not logged in, and a login has not changed that. {lapsed.reason}")

    async def _run_until_logged_out(self) -> None:
        self._active = self._create_job_executor()
        working = asyncio.create_task(self._active.run())
        stuck = asyncio.create_task(self._wait_until_logged_out())
        try:
            done, _ = await asyncio.wait([working, stuck], return_when=asyncio.FIRST_COMPLETED)
            has_acted = self._active.had_acted if self._active.awaits_element else self._outcome.acted
        finally:
            stuck.cancel()
            if working.cancel():
                await asyncio.wait([working])
        if working not in done:
            raise _SessionLapsed(checks.SHOWS_LOGGED_OUT, has_acted=has_acted)
        if isinstance(error := working.exception(), JobFailed):
            if await checks.shows_sign(self._active.window, self._login.logged_out):
                raise _SessionLapsed(checks.SHOWS_LOGGED_OUT, has_acted=has_acted)
            if error.failure.status in checks.UNAUTHORIZED_STATUSES:
                raise _SessionLapsed(error.failure.message, has_acted=has_acted, failure=error.failure)
        working.result()

    async def _wait_until_logged_out(self) -> None:
        """Return once the page has shown `logged_out` for STUCK_S. Applications often show it after loading."""
        polls = 0
        while polls * _POLL_S < STUCK_S:
            await asyncio.sleep(_POLL_S)
            polls = polls + 1 if await checks.shows_sign(self._active.window, self._login.logged_out) else 0

    async def _check_page(self, step: Step | RecordedStep | None) -> None:
        """Raise _SessionLapsed if the page is logged out. Called on the job's first page, and after each capture."""
        login, has_acted = self._login, self._outcome.acted
        window, tab = self._active.window, self._active.tab
        if isinstance(step, steps.Download):
            self._check_download(step)
        if tab.shows_bundle or tab.page.is_closed or not tab.url.startswith("http"):
            return
        was_requested = any(checks.is_same_page(url, login.page) for _, url in self._spec.work.urls)
        self._was_sent_to_login = not (has_acted or was_requested) and checks.is_same_page(tab.url, login.page)
        if self._was_sent_to_login and not await checks.shows_sign(window, login.logged_in):
            raise _SessionLapsed("The site led it to the login page.", has_acted=False)
        logged_in = None if login.check_url else login.logged_in
        if reason := await checks.get_logged_out_reason(window, logged_in, login.logged_out):
            raise _SessionLapsed(reason, has_acted=has_acted)

    def _check_download(self, step: steps.Download) -> None:
        """Raise _SessionLapsed if a download is an unexpected HTML page. There is no page to check for signs."""
        with open_content(self._outcome.captures[-1].data) as file:
            is_html = file.read(1024).lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith(_HTML_PREFIXES)
        if is_html and not (step.name or "").lower().endswith((".html", ".htm")):
            has_acted = not step.url or self._active.had_acted
            reason = "The download is a web page. If it is meant to be, give it a `name` that ends in .html."
            raise _SessionLapsed(reason, has_acted=has_acted)

    def classify_failure(self, failure: Failure) -> Failure:
        """If the attempt failed during a login, say so, and record whether the site rejected the login."""
        if not self._login_flow:
            return failure
        self._outcome.login_failed = self._login_flow.is_rejection(failure)
        message = f"The login failed. {failure.message}"
        if self._outcome.login_failed:
            return login_required(message).failure
        return replace(failure, step=None, message=message)

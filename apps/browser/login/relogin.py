"""Keeping a job logged in: it tells a lapsed session, logs in once, and starts the job's work again."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from apps.browser.login import checks
from apps.browser.login.login_flow import LoginFlow
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.tab import Tab, attach
from apps.browser.steps.runner import PageCheck, StepRunner
from apps.core.failures import Failure, JobFailed
from apps.jobspec import Step, steps
from apps.jobspec.artifact_files import open_content
from apps.jobspec.attempt import AttemptSpec
from apps.jobspec.login import Login
from apps.jobspec.recording import RecordedStep

STUCK_S = 2
"""A job that goes on waiting on a page that is logged out is stopped after this."""
_POLL_S = 0.5
_LOGGED_OUT = "The page shows `logged_out`."
_HTML_PREFIXES = (b"<!doctype html", b"<html", b"<head", b"<body", b"<title", b"<meta", b"<form", b"<script", b"<div")
_REDIRECTED_TO_LOGIN = "The site led it to the login page."


class _SessionLapsed(Exception):
    def __init__(self, how: str, *, has_acted: bool, failure: Failure | None = None) -> None:
        self.how, self.has_acted, self.failure = how, has_acted, failure


class ReloginHandler:
    def __init__(self, login: Login, visit: StepRunner, order: AttemptSpec, report: OutcomeBuilder) -> None:
        self.visit = visit
        """The one that is under way: the job's own, or the login's."""
        self._login, self._tab, self._order, self._outcome = login, visit.tab, order, report.outcome
        self._login_flow: LoginFlow | None = None
        self._has_sent = False
        self._was_redirected_to_login = False

    async def run(self, work: Callable[[PageCheck], Awaitable[None]]) -> None:
        login = self._login
        if self._order.is_session_in_doubt or not await self._passes_check():
            await self._log_in()
        if self._order.function:
            await self._tab.page.goto("about:blank")
        try:
            try:
                await self._run_until_logged_out(work)
            except _SessionLapsed as lapsed:
                if lapsed.has_acted or self._has_sent:
                    raise
                self._outcome.result, self._outcome.captures, self._outcome.acted = {}, [], False
                await self._log_in()
                await self._run_until_logged_out(work)
        except _SessionLapsed as lapsed:
            raise self._to_job_failure(lapsed) from None
        self._outcome.logged_in = self._has_sent
        # Nothing on the job's own pages could have told.
        if (self._order.function or not login.logged_out) and not await self._passes_check():
            raise checks.login_required(
                "The session lapsed while the job ran, so what it captured may be the login page."
            )

    async def _passes_check(self) -> bool:
        if self._login.check_url and self._tab.page.is_closed():  # by the class's function
            blank = await attach(await self._tab.page.context.new_page())
            self._tab = await Tab.from_blank(blank, self._order, self._tab.watch)
        self._tab.watch.is_logging_in = True
        try:
            return await checks.passes_check_url(self._tab, self._login)
        finally:
            self._tab.watch.is_logging_in = False

    async def _log_in(self) -> None:
        self._login_flow = logging_in = LoginFlow(self._login, self._tab, self._order)
        self.visit = logging_in.visit
        await logging_in.run()
        self._login_flow, self._has_sent = None, logging_in.has_sent
        # That the form has gone shows little. Without more, the job's own page has to bear it out.
        self._outcome.logged_in = self._has_sent and bool(self._login.logged_in or self._login.check_url)

    def _to_job_failure(self, lapsed: _SessionLapsed) -> JobFailed:
        if lapsed.has_acted:
            self._outcome.logged_in = self._has_sent
            return checks.login_required(
                f"The session lapsed after the job had acted, so it did not start again. {lapsed.how}"
            )
        # The submitter chose the page, so only the site's own lead back to its login is held against the account.
        self._outcome.login_failed = self._has_sent and self._was_redirected_to_login and not self._outcome.logged_in
        if lapsed.failure and lapsed.failure.status != 401:
            self._outcome.logged_in = self._has_sent
            return JobFailed(lapsed.failure)  # the account may not see that page
        return checks.login_required(f"The page is not logged in, and a login has not changed that. {lapsed.how}")

    async def _run_until_logged_out(self, work: Callable[[PageCheck], Awaitable[None]]) -> None:
        working = asyncio.ensure_future(work(self._check_page))
        stuck = asyncio.create_task(self._wait_until_logged_out())
        try:
            done, _ = await asyncio.wait([working, stuck], return_when=asyncio.FIRST_COMPLETED)
            has_acted = self.visit.had_acted if self.visit.awaits_element else self._outcome.acted
        finally:
            stuck.cancel()
            if working.cancel():
                await asyncio.wait([working])
        if working not in done:
            raise _SessionLapsed(_LOGGED_OUT, has_acted=has_acted)
        if isinstance(error := working.exception(), JobFailed):
            if await checks.shows_sign(self.visit.tab, self._login.logged_out):
                raise _SessionLapsed(_LOGGED_OUT, has_acted=has_acted)
            if error.failure.status in checks.UNAUTHORIZED_STATUSES:
                raise _SessionLapsed(error.failure.message, has_acted=has_acted, failure=error.failure)
        working.result()

    async def _wait_until_logged_out(self) -> None:
        """An application often finds out by itself, after the page has loaded."""
        seen = 0
        while seen * _POLL_S < STUCK_S:
            await asyncio.sleep(_POLL_S)
            seen = seen + 1 if await checks.shows_sign(self.visit.tab, self._login.logged_out) else 0

    async def _check_page(self, tab: Tab, step: Step | RecordedStep | None) -> None:
        """At the job's first page, and wherever it keeps something."""
        login, has_acted = self._login, self._outcome.acted
        if isinstance(step, steps.Download):
            self._check_download(step)
        if tab.shows_bundle or tab.page.is_closed() or not tab.url.startswith("http"):
            return
        asked_for = {checks.normalize_page_url(url) for _, url in self._order.work.urls}
        self._was_redirected_to_login = (
            not has_acted and checks.normalize_page_url(tab.url) in {checks.normalize_page_url(login.page)} - asked_for
        )
        if self._was_redirected_to_login and not await checks.shows_sign(tab, login.logged_in):
            raise _SessionLapsed(_REDIRECTED_TO_LOGIN, has_acted=False)
        if how := await checks.get_logged_out_reason(
            tab, None if login.check_url else login.logged_in, login.logged_out
        ):
            raise _SessionLapsed(how, has_acted=has_acted)

    def _check_download(self, step: steps.Download) -> None:
        """No page is shown, so no sign can be looked for."""
        with open_content(self._outcome.captures[-1].data) as file:
            is_html = file.read(1024).lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith(_HTML_PREFIXES)
        if is_html and not (step.name or "").lower().endswith((".html", ".htm")):
            number = self.visit.step_number or 1
            has_acted = not step.url or any(it.acts for it in self._order.work.all_steps[: number - 1])
            how = "The download is a web page. If it is meant to be, give it a `name` that ends in .html."
            raise _SessionLapsed(how, has_acted=has_acted)

    def classify_failure(self, failure: Failure) -> Failure:
        if not self._login_flow:
            return failure
        self._outcome.login_failed = self._login_flow.is_rejection(failure)
        message = f"The login failed. {failure.message}"
        return (
            checks.login_required(message).failure
            if self._outcome.login_failed
            else replace(failure, step=None, message=message)
        )

"""Playwright's part in an attempt that needs it: the trace, and the choice of executor."""

from collections.abc import Awaitable, Callable

from apps.browser.automation.attachment import PlaywrightAttachment
from apps.browser.diagnostics.traces import Trace
from apps.browser.executors.base import Executor, RunningJob
from apps.browser.executors.selection import get_attached_executor
from apps.browser.login.relogin import LoginExecutor


class JobPlaywright:
    def __init__(self, attachment: PlaywrightAttachment) -> None:
        self.attachment = attachment
        self._trace: Trace | None = None
        attachment.keep_driver()

    async def start(self, job: RunningJob, before_login: Callable[[], Awaitable[None]]) -> Executor:
        """Return the job's executor."""
        spec, attachment = job.spec, self.attachment
        attachment.start_job(job.tabs)
        if "trace" in spec.work.diagnostics:
            self._trace = Trace(attachment.folder, job.builder)
            await self._trace.start(attachment.context)
        if spec.login:
            return LoginExecutor(spec.login, job, attachment, before_login)
        return get_attached_executor(spec)(job, attachment, attachment.first)

    async def finish(self, is_responsive: bool) -> None:
        """Save the trace and detach. Whatever Playwright was still doing for the job ends here."""
        try:
            if self._trace:
                await self._trace.save(is_responsive)
        finally:
            self.attachment.detach()
            if self._trace:
                await self._trace.remove()

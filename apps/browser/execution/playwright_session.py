"""Playwright's part in an attempt that needs it: the attachment, the trace and the executor."""

from collections.abc import Awaitable, Callable

from apps.browser.automation.attachment import PlaywrightAttachment
from apps.browser.chromium.launch import Chromium
from apps.browser.diagnostics import traces
from apps.browser.executors.base import Executor, RunningJob
from apps.browser.executors.selection import get_attached_executor
from apps.browser.login.relogin import LoginExecutor
from apps.browser.relay.client import ClientOptions


class PlaywrightSession:
    def __init__(self, chromium: Chromium, job: RunningJob) -> None:
        self._chromium = chromium
        self._job = job
        self._attachment = PlaywrightAttachment(chromium.driver, chromium.relay)
        self._trace = traces.Trace(chromium.folder, job.builder) if "trace" in job.spec.work.diagnostics else None

    async def start(self, proxy_url: str, before_login: Callable[[], Awaitable[None]]) -> Executor:
        """Attach Playwright, and return the job's executor."""
        job, spec, attachment = self._job, self._job.spec, self._attachment
        folder = self._trace.folder if self._trace else self._chromium.browser.downloads_folder
        options = ClientOptions(bool(spec.function), traces.SNAPSHOT_S if self._trace else None)
        await attachment.attach(job.tabs, proxy_url, folder, options)
        if self._trace:
            await self._trace.start(attachment.context)
        if spec.login:
            return LoginExecutor(spec.login, job, attachment, before_login)
        return get_attached_executor(spec)(job, attachment, attachment.first)

    async def is_lost(self) -> bool:
        return await self._attachment.is_lost()

    async def finish(self, is_responsive: bool) -> None:
        """Save the trace and detach. Whatever Playwright was still doing for the job ends here."""
        try:
            if self._trace:
                await self._trace.save(is_responsive)
        finally:
            self._attachment.detach()
            if self._trace:
                await self._trace.remove()

"""The contexts that have served a job under an isolation policy with `reuse`, and wait for the next."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import urlsplit

from apps.browser.execution.job_context import ContextKey, JobContext
from apps.browser.page.request_options import get_origin
from apps.core.local_lease import LocalLease
from apps.jobspec.attempt import AttemptSpec, ContextReuse
from apps.jobspec.http_auth import Credentials, split_credentials

MAX_IDLE_CONTEXTS = 16


@dataclass(frozen=True)
class ReuseKey:
    """What two jobs must have in common for one to run in the other's context."""

    reuse: ContextReuse
    context: ContextKey
    headers: frozenset[tuple[str, str]]
    credentials: frozenset[tuple[str, Credentials]]
    """By the origin that gets them."""

    @classmethod
    def for_attempt(cls, spec: AttemptSpec) -> Self:
        assert spec.reuse
        work = spec.work
        credentials = {(get_origin(url), found) for _, url in work.urls if (found := split_credentials(url)[1])}
        if work.auth:
            credentials |= {(origin, work.auth.get_credentials(spec.secrets)) for origin in work.named_origins}
        headers = frozenset((name.lower(), value) for name, value in work.headers.items())
        # These settings belong to a CDP session, which is replaced when they change.
        context = replace(ContextKey.for_attempt(spec), keeps_console=False, playwright=None)
        return cls(spec.reuse, context, headers, frozenset(credentials))


@dataclass(frozen=True)
class _IdleContext:
    job_context: JobContext
    key: ReuseKey
    last_host: str

    @property
    def is_expired(self) -> bool:
        return time.monotonic() > self.job_context.opened_at + self.key.reuse.limits.max_age_s


class WarmPool:
    def __init__(self, close: Callable[[JobContext], None], is_allowed: Callable[[], bool]) -> None:
        self._close = close
        self._is_allowed = is_allowed
        self._idle: list[_IdleContext] = []
        """The least recently used first."""

    def __len__(self) -> int:
        return len(self._idle)

    def keep(self, job_context: JobContext, spec: AttemptSpec) -> bool:
        """Take over the context of a job that has succeeded, and start cleaning it. Return false if it must close."""
        if not (spec.reuse and self._is_allowed() and job_context.can_be_cleaned):
            return False
        idle = _IdleContext(job_context, ReuseKey.for_attempt(spec), _get_first_host(spec))
        if idle.is_expired or job_context.job_count >= spec.reuse.limits.max_jobs:
            return False
        job_context.start_cleaning(job_context.key, spec.reuse.limits)
        self._idle.append(idle)
        if len(self._idle) > MAX_IDLE_CONTEXTS:
            self._drop(self._idle[0])
        return True

    async def take(self, spec: AttemptSpec, lease: LocalLease) -> JobContext | None:
        """Return a clean context that this job may use. It may have to wait until one has been cleaned."""
        if not (spec.reuse and self._idle):
            return None
        self.drop_unusable()
        key, host = ReuseKey.for_attempt(spec), _get_first_host(spec)
        if not (matching := [idle for idle in reversed(self._idle) if idle.key == key]):
            return None
        # A page keeps its renderer process only while it stays on one site.
        best = max(matching, key=lambda idle: (idle.last_host == host, idle.job_context.is_ready))
        self._idle.remove(best)
        job_context, context_key = best.job_context, ContextKey.for_attempt(spec)
        is_clean = False
        try:
            if await job_context.wait_until_clean(lease):
                if job_context.key != context_key:
                    job_context.start_cleaning(context_key, spec.reuse.limits)
                is_clean = await job_context.wait_until_clean(lease)
        finally:
            if not is_clean:
                self._close(job_context)
        return job_context if is_clean else None

    def drop_unusable(self) -> None:
        for idle in [idle for idle in self._idle if idle.is_expired or idle.job_context.is_broken]:
            self._drop(idle)

    def clear(self) -> None:
        for idle in list(self._idle):
            self._drop(idle)

    def _drop(self, idle: _IdleContext) -> None:
        self._idle.remove(idle)
        self._close(idle.job_context)


def _get_first_host(spec: AttemptSpec) -> str:
    return next((urlsplit(url).hostname or "" for _, url in spec.work.urls), "")

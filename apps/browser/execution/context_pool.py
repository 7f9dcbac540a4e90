"""A pool of blank browser contexts, opened in advance so that a job can begin with its navigation."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context

from apps.browser.chromium.launch import Chromium
from apps.browser.execution.job_context import ContextKey, JobContext
from apps.browser.execution.warm_pool import WarmPool
from apps.jobspec.attempt import AttemptSpec

MAX_CONTEXTS = 2
NEXT_CONTEXT_AFTER_S = 0.11
"""A job that runs alone for longer leaves a core free to open the next context. A simple capture has ended by then."""
WARM_AFTER_S = 0.15
STALE_S = 30
"""A younger context is not evicted for one with another key. Otherwise jobs that all differ would each open two."""


class ContextPool:
    """Each context is for one profile and route, has had no site and no identity, and is used once."""

    def __init__(
        self, chromium: Chromium, on_stuck: Callable[[], None], is_allowed: Callable[[], bool] = lambda: True
    ) -> None:
        """The pool opens and keeps contexts only while `is_allowed` returns true."""
        self._chromium = chromium
        self._on_stuck = on_stuck
        self._is_allowed = is_allowed
        self._created_at: dict[JobContext, float] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self.warm = WarmPool(self._start_closing, is_allowed)

    def __len__(self) -> int:
        return len(self._created_at)

    def take(self, spec: AttemptSpec) -> JobContext | None:
        self._drop_broken()
        key = ContextKey.for_attempt(spec) if spec.session is None else None
        if job_context := next((context for context in self._created_at if context.key == key), None):
            del self._created_at[job_context]
        return job_context

    @contextmanager
    def preparing_next(self, spec: AttemptSpec) -> Iterator[None]:
        """Wrap a job, and open one context for the next: during the job if it runs alone, or else when it ends."""
        is_prepared = False

        def prepare_if_alone() -> None:
            nonlocal is_prepared
            if is_prepared := self._chromium.jobs == 1:
                self.prepare_for(spec)

        timer = asyncio.get_running_loop().call_later(NEXT_CONTEXT_AFTER_S, prepare_if_alone)
        try:
            yield
        finally:
            timer.cancel()
        if not is_prepared:
            self.prepare_for(spec)

    def prepare_for(self, spec: AttemptSpec) -> None:
        """Open a context for the next job with the same profile and route."""
        if spec.session is not None or spec.reuse or not self._is_allowed():
            return
        self._drop_broken()
        if len(self._created_at) >= MAX_CONTEXTS:
            oldest, made_at = next(iter(self._created_at.items()))
            if time.monotonic() < made_at + STALE_S or oldest.key == ContextKey.for_attempt(spec):
                return
            self._drop(oldest)
        with suppress(OSError):  # no socket for its gate; that must not end the running jobs
            # Use empty context variables, or its tasks would log the next job's errors under the ended job's ids.
            job_context = Context().run(JobContext, self._chromium, ContextKey.for_attempt(spec))
            self._created_at[job_context] = time.monotonic()
            asyncio.get_running_loop().call_later(WARM_AFTER_S, self._warm_up, job_context)

    def clear_unless_allowed(self) -> None:
        self.warm.drop_unusable()
        if (self._created_at or self.warm) and not self._is_allowed():
            self.clear()

    def clear(self) -> None:
        self.warm.clear()
        for job_context in list(self._created_at):
            self._drop(job_context)

    def _warm_up(self, job_context: JobContext) -> None:
        """Warm up the context only once the browser is idle, since that costs more CPU than it saves the job."""
        if job_context not in self._created_at:
            return
        if self._chromium.jobs:
            asyncio.get_running_loop().call_later(WARM_AFTER_S, self._warm_up, job_context)
        else:
            job_context.warm_up()

    def _drop_broken(self) -> None:
        for job_context in [context for context in self._created_at if context.is_broken]:
            self._drop(job_context)

    def _drop(self, job_context: JobContext) -> None:
        del self._created_at[job_context]
        self._start_closing(job_context)

    def _start_closing(self, job_context: JobContext) -> None:
        self._closing.add(task := asyncio.create_task(self._close(job_context)))
        task.add_done_callback(self._closing.discard)

    async def _close(self, job_context: JobContext) -> None:
        if not await job_context.close():
            self._on_stuck()

"""Contexts made ahead of their jobs, so that a job begins with its navigation."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from apps.browser.chromium.launch import Chromium
from apps.browser.execution.job_context import ContextKey, JobContext
from apps.jobspec.attempt import AttemptSpec

MAX_CONTEXTS = 2
WARM_AFTER_S = 0.15
STALE_S = 30
"""Until then a context is not given up for one of another kind, or jobs that all differ would each open two."""


class ContextPool:
    """Each is for one profile and route, has had no site and no identity, and is used once."""

    def __init__(self, chromium: Chromium, on_stuck: Callable[[], None]) -> None:
        self._chromium = chromium
        self._on_stuck = on_stuck
        self._created_at: dict[JobContext, float] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._created_at)

    def take(self, order: AttemptSpec) -> JobContext | None:
        self._drop_broken()
        kind = ContextKey.of(order) if order.session is None else None
        if fresh := next((it for it in self._created_at if it.kind == kind), None):
            del self._created_at[fresh]
        return fresh

    def prepare_for(self, order: AttemptSpec) -> None:
        """Makes a context for another job like this one."""
        if order.session is not None:
            return
        self._drop_broken()
        if len(self._created_at) >= MAX_CONTEXTS:
            oldest, made_at = next(iter(self._created_at.items()))
            if time.monotonic() < made_at + STALE_S or oldest.kind == ContextKey.of(order):
                return
            self._drop(oldest)
        with suppress(OSError):  # no socket for its gate, which must not end the jobs that run
            # Its tasks would inherit the ids of the job that has ended, and log the next one's troubles under them.
            self._created_at[fresh := Context().run(JobContext, self._chromium, ContextKey.of(order))] = (
                time.monotonic()
            )
            asyncio.get_running_loop().call_later(WARM_AFTER_S, self._warm_up, fresh)

    def clear(self) -> None:
        for fresh in list(self._created_at):
            self._drop(fresh)

    def _warm_up(self, fresh: JobContext) -> None:
        """It costs more CPU than it saves the job, so only an idle browser does it."""
        if fresh in self._created_at and not self._chromium.jobs:
            fresh.warm_up()

    def _drop_broken(self) -> None:
        for fresh in [it for it in self._created_at if it.is_broken]:
            self._drop(fresh)

    def _drop(self, fresh: JobContext) -> None:
        del self._created_at[fresh]
        self._closing.add(task := asyncio.create_task(self._close(fresh)))
        task.add_done_callback(self._closing.discard)

    async def _close(self, fresh: JobContext) -> None:
        if not await fresh.close():
            self._on_stuck()

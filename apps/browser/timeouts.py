"""The timeouts of a running job and of its current step."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator


class Timeouts:
    def __init__(self, job_timeout_s: float) -> None:
        self._job_deadline = time.monotonic() + job_timeout_s
        self._step_deadline = math.inf
        self._step_timeout: asyncio.Timeout | None = None

    @property
    def deadline(self) -> float:
        """Return when the job or its current step times out, on the monotonic clock."""
        return min(self._job_deadline, self._step_deadline)

    @property
    def job_seconds_left(self) -> float:
        return self._job_deadline - time.monotonic()

    @contextlib.asynccontextmanager
    async def step(self, timeout_s: float | None) -> AsyncIterator[None]:
        """Run a step, and raise TimeoutError if it takes longer than `timeout_s`."""
        self._step_deadline = time.monotonic() + (timeout_s or math.inf)
        try:
            async with asyncio.timeout(timeout_s) as self._step_timeout:
                yield
        finally:
            self._step_deadline, self._step_timeout = math.inf, None

    def extend(self, seconds: float) -> None:
        self._job_deadline += seconds
        self._step_deadline += seconds
        if self._step_timeout and (when := self._step_timeout.when()) and not self._step_timeout.expired():
            self._step_timeout.reschedule(when + seconds)

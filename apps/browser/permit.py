"""A lease as the worker's own process knows it."""

import asyncio
import time

from apps.browser.outcome import ErrorKind, Failure

LAPSED = Failure(ErrorKind.INFRASTRUCTURE, "lease_lapsed", "The worker could not renew the job's lease in time.")


class Permit:
    """The right to keep running, until a time on the monotonic clock. Once lost it never comes back."""

    def __init__(self, until: float) -> None:
        self._until = until
        self._stop_reason: Failure | None = None
        self._stopped = asyncio.Event()

    @property
    def lapsed(self) -> bool:
        """Reads the clock, so that a process that was frozen knows at once, before any timer fires."""
        return time.monotonic() >= self._until

    def extend(self, until: float) -> None:
        if not self.lapsed:
            self._until = until

    def stop(self, reason: Failure) -> None:
        """Asks the job to end now, as on a cancel. The first reason stands."""
        self._stop_reason = self._stop_reason or reason
        self._stopped.set()

    async def ended(self) -> Failure:
        """Waits until the job is stopped or the permit lapses, and says which."""
        while self._stop_reason is None:
            if self.lapsed:
                return LAPSED
            try:
                await asyncio.wait_for(self._stopped.wait(), self._until - time.monotonic())
            except TimeoutError:
                continue
        return self._stop_reason

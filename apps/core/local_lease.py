"""The worker's in-memory copy of an attempt's lease."""

import asyncio
import contextlib
import time
from enum import IntEnum, auto

from apps.core.failures import ErrorKind, Failure

LEASE_LAPSED = Failure(ErrorKind.INFRASTRUCTURE, "lease_lapsed", "The worker could not renew the job's lease in time.")


class ContextPhase(IntEnum):
    PENDING = auto()
    STARTING = auto()
    ACTIVE = auto()
    CLOSING = auto()


class LocalLease:
    """The right to keep running until a deadline on the monotonic clock. Once lapsed, it cannot be extended."""

    def __init__(self, until: float) -> None:
        self._until = until
        self._stop_reason: Failure | None = None
        self._stopped = asyncio.Event()
        self._entered = {ContextPhase.PENDING: time.monotonic()}

    @property
    def phase(self) -> ContextPhase:
        return max(self._entered)

    def enter(self, phase: ContextPhase) -> None:
        self._entered.setdefault(phase, time.monotonic())

    def opening_s(self, within_s: float) -> float | None:
        """Return how long the context took to open, or has taken so far. None if it opened over `within_s` ago."""
        now = time.monotonic()
        opened = min((at for phase, at in self._entered.items() if phase > ContextPhase.STARTING), default=now)
        if ContextPhase.STARTING not in self._entered or now - opened > within_s:
            return None
        return opened - self._entered[ContextPhase.STARTING]

    @property
    def lapsed(self) -> bool:
        """Check the clock, so that a process that was frozen notices at once, before any timer fires."""
        return time.monotonic() >= self._until

    def extend(self, until: float) -> None:
        if not self.lapsed:
            self._until = until

    def stop(self, reason: Failure) -> None:
        """Ask the job to end now, as on a cancel. Only the first reason is kept."""
        if reason is LEASE_LAPSED:  # the lease is gone, whatever the clock says
            self._until = min(self._until, time.monotonic())
        self._stop_reason = self._stop_reason or reason
        self._stopped.set()

    async def ended(self) -> Failure:
        """Wait until the job is stopped or the lease lapses, and return the reason."""
        while self._stop_reason is None:
            if self.lapsed:
                return LEASE_LAPSED
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopped.wait(), self._until - time.monotonic())
        return self._stop_reason

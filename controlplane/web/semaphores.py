"""A weighted semaphore for the event loop, whose queue is refused with 503 when it stops moving."""

import asyncio
import math
import time
from collections import OrderedDict
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from apps.core.errors import Unavailable

RETRY_AFTER_S = 5


@dataclass
class Permit(AbstractContextManager["Permit"]):
    """A part of a semaphore's capacity. Leaving its `with` block releases it."""

    semaphore: "Semaphore"
    amount: int
    acquired_at: float = field(default_factory=time.monotonic)

    def __exit__(self, *_: object) -> None:
        self.semaphore.release(self)


class Semaphore:
    """Hands out parts of a capacity, first come first served. An amount above the capacity takes all of it."""

    def __init__(self, capacity: int, message: str, *, timeout_s: float = 30) -> None:
        self.capacity = capacity
        self._message, self._timeout_s = message, timeout_s
        self.used = 0
        self._queue: OrderedDict[asyncio.Future[Permit], int] = OrderedDict()
        self._progressed_at = -math.inf

    def try_acquire(self, amount: int = 1) -> Permit | None:
        return self.force_acquire(amount) if not self._queue and self._fits(amount) else None

    def acquire_or_refuse(self) -> Permit:
        if permit := self.try_acquire():
            return permit
        raise self._refusal()

    def force_acquire(self, amount: int) -> Permit:
        """Take the amount even past the capacity, for work that has already been done."""
        self.used += amount
        return Permit(self, amount)

    async def acquire(self, amount: int = 1) -> Permit:
        """Wait for the amount, or raise Unavailable after `timeout_s` in which no permit was released promptly.

        So a burst is served however long its queue is, while nothing piles up behind an unavailable database.
        """
        if permit := self.try_acquire(amount):
            return permit
        granted: asyncio.Future[Permit] = asyncio.get_running_loop().create_future()
        self._queue[granted] = amount
        try:
            while not (await asyncio.wait([granted], timeout=self._timeout_s))[0]:
                if time.monotonic() - self._progressed_at > self._timeout_s:
                    raise self._refusal()
        except BaseException:
            if not granted.done():
                del self._queue[granted]
            elif not granted.exception():
                self.used -= amount
            self._grant()
            raise
        return granted.result()

    def refuse_queued(self, message: str) -> None:
        while self._queue:
            self._queue.popitem()[0].set_exception(Unavailable(message, retry_after_s=RETRY_AFTER_S))

    def release(self, permit: Permit) -> None:
        self.used -= permit.amount
        if (now := time.monotonic()) - permit.acquired_at < self._timeout_s / 2:
            self._progressed_at = now
        self._grant()

    def _fits(self, amount: int) -> bool:
        return not self.used or self.used + amount <= self.capacity

    def _grant(self) -> None:
        while self._queue and self._fits(next(iter(self._queue.values()))):
            granted, amount = self._queue.popitem(last=False)
            granted.set_result(self.force_acquire(amount))

    def _refusal(self) -> Unavailable:
        return Unavailable(self._message, retry_after_s=RETRY_AFTER_S)

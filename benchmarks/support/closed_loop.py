"""The closed-loop load generator, used for both Loadline and the scripts that it is compared with."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple


class Batch(NamedTuple):
    jobs_per_s: float
    failures: int
    times_s: list[float]


async def closed_loop(
    job: Callable[[], Awaitable[bool]], jobs: int, at_once: int, longest_s: float = 3600, pause_s: float = 0
) -> Batch:
    """Start a job whenever one ends, until `jobs` have run or the time is up. The rate counts only successes."""
    left, times_s, failures, began = iter(range(jobs)), [], 0, time.monotonic()

    async def lane() -> None:
        nonlocal failures
        for _ in left:
            await asyncio.sleep(pause_s)
            if (started := time.monotonic()) - began > longest_s:
                return
            if await job():
                times_s.append(time.monotonic() - started)
            else:
                failures += 1

    await asyncio.gather(*(lane() for _ in range(at_once)))
    return Batch(len(times_s) / (time.monotonic() - began), failures, times_s)

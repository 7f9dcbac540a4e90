"""The soft limit of web's thread pools."""

import asyncio
import threading

import pytest

from controlplane.web import thread_pools
from controlplane.web.thread_pools import ThreadPool

PATIENCE_S = 60


async def test_a_call_past_the_soft_limit_waits_for_an_earlier_one(monkeypatch):
    monkeypatch.setattr(thread_pools, "SLOW_AFTER_S", 3600)
    pool, may_end = ThreadPool(2, "tests", soft_limit=1), threading.Event()
    first = await pool.start(lambda: may_end.wait(PATIENCE_S))
    cancelled = asyncio.create_task(pool.start(int))
    await asyncio.sleep(0)
    assert not cancelled.done()
    cancelled.cancel()
    with pytest.raises(asyncio.CancelledError):
        await cancelled
    second = asyncio.create_task(pool.run(first.done))
    may_end.set()
    assert await second


async def test_slow_calls_do_not_count_against_the_soft_limit():
    pool, all_running = ThreadPool(3, "tests", soft_limit=1), threading.Barrier(3, timeout=PATIENCE_S)
    for _ in range(2):
        assert sorted(await asyncio.gather(*(pool.run(all_running.wait) for _ in range(3)))) == [0, 1, 2]

"""Web's weighted semaphore and its connection limits."""

import asyncio

import pytest

from apps.core.errors import Unavailable
from controlplane.web.connection_limits import ConnectionLimits
from controlplane.web.semaphores import Semaphore


async def queued(semaphore, amount):
    task = asyncio.create_task(semaphore.acquire(amount))
    await asyncio.sleep(0)
    return task


async def test_a_large_amount_is_not_overtaken_and_may_exceed_the_capacity():
    semaphore = Semaphore(10, "Busy.")
    with await semaphore.acquire(5):
        large, small = await queued(semaphore, 50), await queued(semaphore, 1)
    with await large:
        assert not small.done()
    assert (await small).amount == 1


@pytest.mark.parametrize("is_granted", [False, True])
async def test_a_cancelled_request_keeps_no_capacity(is_granted):
    semaphore = Semaphore(1, "Busy.")
    with await semaphore.acquire():
        cancelled, following = await queued(semaphore, 1), await queued(semaphore, 1)
        cancelled.cancel()
        if not is_granted:
            await asyncio.wait([cancelled])
    with await asyncio.wait_for(following, 10):
        assert not semaphore.try_acquire()
    assert semaphore.try_acquire()


async def test_a_queue_that_does_not_move_is_refused():
    semaphore = Semaphore(1, "Busy.", timeout_s=0.01)
    with await semaphore.acquire(), pytest.raises(Unavailable, match="Busy"):
        await semaphore.acquire()
    assert semaphore.try_acquire()


@pytest.mark.parametrize("files", [256, 1024, 4096, 8192, 65536])
def test_the_limits_fit_the_open_files_and_leave_connections_for_probes(files):
    limits = ConnectionLimits.for_open_files(files)
    assert limits.connections + limits.uploads + limits.downloads <= files - 128
    assert 0 < limits.waiting_requests < limits.requests < limits.connections - limits.uploads

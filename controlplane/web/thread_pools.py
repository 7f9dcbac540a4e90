"""The thread pools in which views run: one for each kind of request, so that a slow kind does not hold up the rest."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from django.conf import settings
from django.db import connection

from apps.core.db.connections import WEB_POOL_SIZE
from controlplane.web.semaphores import Semaphore

T = TypeVar("T")
SLOW_AFTER_S = 0.1
_semaphores: list[Semaphore] = []


class ThreadPool:
    """Starts threads as they are needed, up to `size`. Work that waits for one does so on the event loop."""

    def __init__(self, size: int, name: str, *, soft_limit: int | None = None) -> None:
        """With a `soft_limit`, only that many calls run at once, not counting those that have taken `SLOW_AFTER_S`."""
        self._executor = ThreadPoolExecutor(size, name)
        message = f"All of the server's threads for {name} are busy. The database or the storage may be slow."
        self._free = Semaphore(size, message, timeout_s=10)
        self._soft_limit = Semaphore(soft_limit, message) if soft_limit else None
        _semaphores.append(self._free)

    async def start(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Wait for a free thread, and start the work in it. If this raises, the work never runs."""

        def run_and_return_connection() -> T:
            try:
                return work()
            finally:
                connection.close()

        loop = asyncio.get_running_loop()
        with ExitStack() as stack:
            stack.enter_context(await self._free.acquire())
            if self._soft_limit:
                until_slow = stack.enter_context(ExitStack())
                until_slow.enter_context(await self._soft_limit.acquire())
                until_slow.callback(loop.call_later(SLOW_AFTER_S, until_slow.close).cancel)
            running = loop.run_in_executor(self._executor, run_and_return_connection)
            permits = stack.pop_all()
        running.add_done_callback(lambda _: permits.close())
        return running

    async def run(self, work: Callable[[], T]) -> T:
        # Shielded, so that the thread counts as busy until the work has really ended.
        return await asyncio.shield(await self.start(work))


def refuse_queued() -> None:
    """Send 503 to every request that waits for a thread, because web is about to stop."""
    for semaphore in _semaphores:
        semaphore.refuse_queued("The server is stopping. Send the request again.")


# With the embedded database a quick request waits for the GIL or its class's lock. More threads would gain little, and
# each would open a connection, whose server process takes 5 MB.
API = ThreadPool(WEB_POOL_SIZE, "API requests", soft_limit=2 if settings.ONE_MACHINE else None)
PROBES = ThreadPool(2, "probes")
LARGE_REQUESTS = ThreadPool(2, "large requests")
FINISHED_JOB_RESPONSES = ThreadPool(4, "requests that have waited for a job")
DOWNLOADS = ThreadPool(16, "downloads")
CONSOLE = ThreadPool(4, "console pages")
# These keep their database connection while they read the storage, so they must be fewer than the connections.
CONSOLE_PREVIEWS = ThreadPool(2, "console pages that show artifacts")
PUBLIC_FILES = ThreadPool(2, "static files")

"""The thread pools in which views run: one for each kind of request, so that a slow kind does not hold up the rest."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from django.db import connection

from apps.core.db.connections import WEB_POOL_SIZE
from controlplane.web.semaphores import Semaphore

T = TypeVar("T")
_semaphores: list[Semaphore] = []


class ThreadPool:
    """Starts threads as they are needed, up to `size`. Work that waits for one does so on the event loop."""

    def __init__(self, size: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(size, name)
        message = f"All of the server's threads for {name} are busy. The database or the storage may be slow."
        self._free = Semaphore(size, message, timeout_s=10)
        _semaphores.append(self._free)

    async def start(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Wait for a free thread, and start the work in it. If this raises, the work never runs."""

        def run_and_return_connection() -> T:
            try:
                return work()
            finally:
                connection.close()

        permit = await self._free.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._executor, run_and_return_connection)
        running.add_done_callback(lambda _: self._free.release(permit))
        return running

    async def run(self, work: Callable[[], T]) -> T:
        # Shielded, so that the thread counts as busy until the work has really ended.
        return await asyncio.shield(await self.start(work))


def refuse_queued() -> None:
    """Send 503 to every request that waits for a thread, because web is about to stop."""
    for semaphore in _semaphores:
        semaphore.refuse_queued("The server is stopping. Send the request again.")


API = ThreadPool(WEB_POOL_SIZE, "API requests")
PROBES = ThreadPool(2, "probes")
LARGE_REQUESTS = ThreadPool(2, "large requests")
FINISHED_JOB_RESPONSES = ThreadPool(4, "requests that have waited for a job")
DOWNLOADS = ThreadPool(16, "downloads")
CONSOLE = ThreadPool(4, "console pages")
# These keep their database connection while they read the storage, so they must be fewer than the connections.
CONSOLE_PREVIEWS = ThreadPool(2, "console pages that show artifacts")
PUBLIC_FILES = ThreadPool(2, "static files")

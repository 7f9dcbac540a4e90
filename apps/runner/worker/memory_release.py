"""Return a worker's memory to the operating system after a large job."""

import asyncio
import contextlib

import psutil
from django import db

from apps.core.system.heap import release_free_memory
from apps.core.units import MB
from apps.jobs.lifecycle.attempt_start import Claim
from apps.runner.worker.db_thread import DatabaseThread, DatabaseUnavailable

GROWTH_BYTES = 32 * MB
"""Small jobs do not make a worker grow by this much, so they never pay for a release."""
LARGE_INPUT_BYTES = 4 * MB
DELAY_S = 2
"""From the end of a job to the check, which then covers every job that has ended meanwhile."""


class MemoryRelease:
    """Releases memory when the worker's resident size has grown, whatever made the job large."""

    def __init__(self, database: DatabaseThread) -> None:
        self._database = database
        self._process = psutil.Process()
        self._initial_bytes = self._process.memory_info().rss
        self._job_ended = asyncio.Event()
        self._has_read_large_input = False

    def job_ended(self, claim: Claim) -> None:
        self._has_read_large_input |= _get_input_bytes(claim) > LARGE_INPUT_BYTES
        self._job_ended.set()

    async def run(self) -> None:
        while True:
            await self._job_ended.wait()
            await asyncio.sleep(DELAY_S)
            self._job_ended.clear()
            with contextlib.suppress(DatabaseUnavailable, OSError, psutil.Error):  # as when no file descriptor is free
                await self._release()

    async def _release(self) -> None:
        if self._has_read_large_input:
            self._has_read_large_input = False
            # A libpq connection keeps a buffer as large as the largest row that it has read.
            await self._database(db.connections.close_all)
        if self._process.memory_info().rss > self._initial_bytes + GROWTH_BYTES:
            release_free_memory()


def _get_input_bytes(claim: Claim) -> int:
    bundle = claim.spec.bundle
    files = [bundle.html, *bundle.assets.values()] if bundle else claim.spec.uploads.values()
    return len(claim.lease.job.input.encrypted_work) + sum(map(len, files))

"""Record what an attempt does, under its lease: its logins, its one-time codes, its artifacts and its outcome."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from apps.core.auth.totp import CodePeriod
from apps.core.failures import ErrorKind, Failure
from apps.core.local_lease import LEASE_LAPSED, LocalLease
from apps.core.storage.errors import StorageUnavailable
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.lifecycle import attempt_finish, attempt_progress
from apps.jobs.lifecycle.attempt_start import Claim
from apps.jobs.models import Artifact
from apps.jobspec.artifact_files import ArtifactFile
from apps.jobspec.outcome import AttemptOutcome, Capture
from apps.runner.worker.db_thread import RETRY_DELAY_S, DatabaseThread, DatabaseUnavailable

logger = logging.getLogger(__name__)

T = TypeVar("T")

STORAGE_TIMEOUT_S = 20
_NOT_STORED = Failure(
    ErrorKind.INFRASTRUCTURE, "storage_failed", "The job's artifacts could not be stored. The worker's log says why."
)


class _StoreResult(NamedTuple):
    files: Sequence[Artifact]
    failure: Failure | None = None


class AttemptReporter:
    def __init__(self, claim: Claim, lease: LocalLease, database: DatabaseThread) -> None:
        self._claim, self._lease, self._database = claim, lease, database
        self._storing: asyncio.Task[_StoreResult] | None = None
        self._captures: list[Capture] = []

    async def record_login_attempt(self) -> None:
        await self._write_under_lease(attempt_progress.record_login_attempt)

    async def claim_code(self, name: str, period_s: int, max_extension_s: float) -> CodePeriod:
        return await self._write_under_lease(
            lambda claim: attempt_progress.claim_code(claim, name, period_s, max_extension_s)
        )

    async def _write_under_lease(self, write: Callable[[Claim], T]) -> T:
        """Retry until the write succeeds. If the lease is lost, the job is cancelled while it waits here."""
        while True:
            try:
                return await self._database(write, self._claim)
            except attempt_progress.LeaseLost:
                self._lease.stop(LEASE_LAPSED)
            except DatabaseUnavailable:
                pass
            await asyncio.sleep(RETRY_DELAY_S)

    def start_storing(self, outcome: AttemptOutcome) -> None:
        """Start writing the files of a successful attempt while its context closes."""
        self._captures = list(outcome.captures)
        self._storing = asyncio.create_task(_store_artifacts(self._claim, outcome, self._lease))

    async def report(self, outcome: AttemptOutcome) -> None:
        """Store the artifacts and record the outcome. If the database stays unavailable, the lease lapses."""
        stored = await (self._storing or _store_artifacts(self._claim, outcome, self._lease))
        for capture in (*self._captures, *outcome.captures):
            if isinstance(capture.data, ArtifactFile):
                capture.data.close()
        if self._storing and outcome.failure:  # it failed while closing. Files without rows are deleted later
            outcome, stored = dataclasses.replace(outcome, captures=self._captures), _StoreResult([])
        outcome = dataclasses.replace(outcome, failure=outcome.failure or stored.failure)
        while not self._lease.lapsed:
            try:
                await self._database(attempt_finish.finish, self._claim, outcome, stored.files)
                break
            except DatabaseUnavailable:
                await asyncio.sleep(RETRY_DELAY_S)


async def _store_artifacts(claim: Claim, outcome: AttemptOutcome, lease: LocalLease) -> _StoreResult:
    """Store the artifacts, and retry for a while if that fails.

    The job keeps its slot meanwhile. Otherwise an outage of the storage would run and fail the whole queue.
    """
    attempt, deadline = claim.lease.attempt, time.monotonic() + STORAGE_TIMEOUT_S
    failure = _NOT_STORED
    while not lease.lapsed:
        try:
            return _StoreResult(await asyncio.to_thread(artifact_storage.save_files, attempt, outcome))
        except Exception as error:  # no error may stop the group's other jobs
            if isinstance(error, StorageUnavailable):
                failure = dataclasses.replace(_NOT_STORED, message=str(error))
            if time.monotonic() > deadline:
                logger.error("The artifacts of job %s could not be stored: %s", attempt.job_id, error)
                break
            await asyncio.sleep(1)
    return _StoreResult([], failure)

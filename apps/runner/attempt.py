"""The end of an attempt in a worker: store what it made, and report it under its lease."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Sequence

from apps.browser.outcome import ErrorKind, Failure, Outcome
from apps.browser.permit import Permit
from apps.core.storage import StorageAway
from apps.jobs import artifacts, finishing
from apps.jobs.models import Artifact
from apps.jobs.starting import Claim
from apps.runner.database import RETRY_S, DatabaseAway, DatabaseThread

logger = logging.getLogger(__name__)

STORAGE_PATIENCE_S = 20
_NOT_STORED = Failure(
    ErrorKind.INFRASTRUCTURE, "storage_failed", "The job's artifacts could not be stored. The worker's log says why."
)


async def report(claim: Claim, outcome: Outcome, permit: Permit, database: DatabaseThread) -> None:
    """If the end cannot be reported, the lease lapses and is fenced."""
    outcome, files = await _stored(claim, outcome, permit)
    while not permit.lapsed:
        try:
            await database(finishing.finish, claim, outcome, files)
            break
        except DatabaseAway:
            await asyncio.sleep(RETRY_S)


async def _stored(claim: Claim, outcome: Outcome, permit: Permit) -> tuple[Outcome, Sequence[Artifact]]:
    """Keeps the slot while storage is away, or the whole queue would be run and thrown away."""
    attempt, patience = claim.lease.attempt, time.monotonic() + STORAGE_PATIENCE_S
    failure = _NOT_STORED
    while not permit.lapsed:
        try:
            return outcome, await asyncio.to_thread(artifacts.store, attempt, outcome)
        except Exception as error:  # whatever it is, the group's other jobs go on
            if isinstance(error, StorageAway):
                failure = dataclasses.replace(_NOT_STORED, message=str(error))
            if time.monotonic() > patience:
                logger.error("The artifacts of job %s could not be stored: %s", attempt.job_id, error)
                break
            await asyncio.sleep(1)
    return dataclasses.replace(outcome, failure=outcome.failure or failure), []

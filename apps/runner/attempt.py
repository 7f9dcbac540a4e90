"""One attempt in a worker: run it, store what it made, report it under its lease."""

import asyncio
import dataclasses
import logging
from collections.abc import Sequence

from apps.browser.chromium import Chromium
from apps.browser.outcome import ErrorKind, Failure, Outcome
from apps.browser.permit import Permit
from apps.browser.run import run
from apps.jobs import artifacts, finishing
from apps.jobs.models import Artifact
from apps.jobs.starting import Claim
from apps.runner.database import RETRY_S, DatabaseAway, DatabaseThread

logger = logging.getLogger(__name__)


async def carry_out(chromium: Chromium, claim: Claim, permit: Permit, database: DatabaseThread) -> bool:
    """Says whether the context is known closed. If the end cannot be reported, the lease lapses and is fenced."""
    outcome = await run(chromium, claim.order, permit)
    outcome, files = await _stored(claim, outcome)
    while not permit.lapsed:
        try:
            await database(finishing.finish, claim, outcome, files)
            break
        except DatabaseAway:
            await asyncio.sleep(RETRY_S)
    return outcome.closed


async def _stored(claim: Claim, outcome: Outcome) -> tuple[Outcome, Sequence[Artifact]]:
    attempt = claim.lease.attempt
    try:
        return outcome, await asyncio.to_thread(artifacts.store, attempt, outcome)
    except OSError as error:
        logger.error("The artifacts of job %s could not be stored: %s", attempt.job_id, error)
        await asyncio.to_thread(artifacts.discard, attempt)
        message = f"The job's artifacts could not be stored: {error.strerror}."
        failure = outcome.failure or Failure(ErrorKind.INFRASTRUCTURE, "storage_failed", message)
        return dataclasses.replace(outcome, failure=failure), []

"""The exceptions that end a measurement or a comparison early, and the handler that records them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django import db

from apps.core.db import outages
from apps.core.errors import Refusal

logger = logging.getLogger(__name__)

OVERHEAD_S = 8
"""The part of a run's time limit that is set aside for starting its task and for the command that follows it."""


class Inconclusive(Exception):
    """The run has no result. The message appears in the report."""


class Interrupted(Inconclusive):
    """The run was stopped by something unrelated to the job."""


class BrowserLaunchFailed(Inconclusive):
    """The groups that a load needs did not become ready."""


class JobExceedsMargin(Inconclusive):
    """One job alone leaves the host less than its margin of memory or processes."""


class ReservationEnded(Exception):
    """The reservation has ended, and whatever ended it has already recorded why."""


@contextmanager
def record_abort(
    run: object, *, on_inconclusive: Callable[[str], None], on_interrupted: Callable[[str], None]
) -> Iterator[None]:
    """Catch whatever ends a run early, and pass the reason to a callback. Both callbacks must release the host."""
    try:
        yield
    except ReservationEnded:
        pass
    except (Refusal, Interrupted) as reason:
        on_interrupted(str(reason))
    except Inconclusive as reason:
        on_inconclusive(str(reason))
    except outages.UNAVAILABLE:
        db.connection.close()  # if the database is still unavailable, the reservation expires
        on_interrupted("The database did not answer.")
    except Exception:
        logger.exception("%s failed.", run)
        on_interrupted("Loadline failed; the worker's log has the cause.")

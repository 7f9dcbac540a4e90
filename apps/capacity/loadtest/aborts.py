"""The ways that a task which owns a reservation ends without a result."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django import db

from apps.core.errors import Refusal

logger = logging.getLogger(__name__)

OVERHEAD_S = 8
"""Of the time that a run may take, what goes to starting its task and to the command that follows it."""


class Inconclusive(Exception):
    """Its text is for the report."""


class Interrupted(Inconclusive):
    """By something that had nothing to do with the work."""


class BrowserLaunchFailed(Inconclusive):
    pass


class JobExceedsMargin(Inconclusive):
    pass


class ReservationEnded(Exception):
    """The reservation is gone, and whoever ended it has said why."""


@contextmanager
def record_abort(
    what: object, *, on_inconclusive: Callable[[str], None], on_interrupted: Callable[[str], None]
) -> Iterator[None]:
    """Each of the two gives the host back."""
    try:
        yield
    except ReservationEnded:
        pass
    except (Refusal, Interrupted) as reason:
        on_interrupted(str(reason))
    except Inconclusive as reason:
        on_inconclusive(str(reason))
    except (db.OperationalError, db.InterfaceError):
        db.connection.close()  # if the database is still away, the reservation lapses
        on_interrupted("The database did not answer.")
    except Exception:
        logger.exception("%s failed.", what)
        on_interrupted("Loadline failed; the worker's log has the cause.")

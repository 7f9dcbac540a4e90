"""The ways that a task which owns a reservation ends without a result."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django import db

from apps.core.errors import Refusal

logger = logging.getLogger(__name__)

OUTSIDE_S = 8
"""Of the time that a run may take, what goes to starting its task and to the command that follows it."""


class Inconclusive(Exception):
    """Its text is for the report."""


class Interrupted(Inconclusive):
    """By something that had nothing to do with the work."""


class NoBrowser(Inconclusive):
    pass


class TooHungry(Inconclusive):
    pass


class Ended(Exception):
    """The reservation is gone, and whoever ended it has said why."""


@contextmanager
def reported(what: object, *, inconclusive: Callable[[str], None], cut_off: Callable[[str], None]) -> Iterator[None]:
    """Each of the two gives the host back."""
    try:
        yield
    except Ended:
        pass
    except (Refusal, Interrupted) as reason:
        cut_off(str(reason))
    except Inconclusive as reason:
        inconclusive(str(reason))
    except (db.OperationalError, db.InterfaceError):
        db.connection.close()  # if the database is still away, the reservation lapses
        cut_off("The database did not answer.")
    except Exception:
        logger.exception("%s failed.", what)
        cut_off("Loadline failed; the worker's log has the cause.")

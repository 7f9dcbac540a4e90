"""The fleet's periodic work, beside the agent so that it never delays its watch. Any host may do each."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

from django import db
from django.contrib.sessions.backends.db import SessionStore
from django.db.models.functions import Now

from apps.core.db import raw_sql
from apps.core.db.compiled import ExistsQuery, affirmed
from apps.core.states import Mode
from apps.core.storage.errors import StorageUnavailable
from apps.core.system import background
from apps.fleet.models import Group, GroupState
from apps.jobs import controls, recurring, retention
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.models import Attempt, Job, RecurringJob

logger = logging.getLogger(__name__)


class Every(NamedTuple):
    seconds: float
    only_if: ExistsQuery | None = None
    """It must say yes whenever the chore has work. The questions of all chores that are due take one statement."""
    by_one_host: bool = False
    """For one that is costly, needs nothing but the database, and never has more to do."""


Schedule = dict[Callable[[], object], Every]
"""A chore that gives True has more to do, and runs again at once."""

_TAKE_TURN = """
    INSERT INTO runner_turn AS turn (chore, due_at) VALUES (%s, statement_timestamp() + make_interval(secs => %s))
    ON CONFLICT (chore) DO UPDATE SET due_at = excluded.due_at WHERE turn.due_at <= statement_timestamp()
    RETURNING chore
"""
_TIME_CRITICAL: Schedule = {
    recurring.fire_due: Every(1, ExistsQuery(RecurringJob.objects.filter(next_at__lte=Now()))),
    controls.close_groups_of_retired_hosts: Every(
        2, ExistsQuery(Group.objects.filter(host__mode=Mode.RETIRED).exclude(state=GroupState.CLOSED))
    ),
}
_HOUSEKEEPING: Schedule = {
    artifact_storage.delete_stray_files: Every(5, ExistsQuery(Attempt.objects.filter(has_stray_files=True))),
    retention.discard_trials: Every(
        10, ExistsQuery(Job.objects.filter(reservation__isnull=False, input_removed=False))
    ),
    retention.sweep: Every(60),
    SessionStore.clear_expired: Every(3600),
}


def select_runnable(timetable: Schedule) -> list[Callable[[], object]]:
    """Those of its chores that may have something to do."""
    yes = affirmed([it.only_if for it in timetable.values() if it.only_if])
    wanted = {chore: it for chore, it in timetable.items() if not it.only_if or it.only_if in yes}
    return [chore for chore, it in wanted.items() if not it.by_one_host or _claim_turn(chore, it.seconds)]


def _claim_turn(chore: Callable[[], object], seconds: float) -> bool:
    # A little early, so that the host which took the last turn is in time for the next.
    return bool(raw_sql.fetch_all(_TAKE_TURN, [f"{chore.__module__}.{chore.__name__}", seconds * 0.9]))


class PeriodicRunner:
    def __init__(self, punctual: Schedule, slow: Schedule) -> None:
        """These are done besides the fleet's own."""
        self._timetables = _TIME_CRITICAL | punctual, _HOUSEKEEPING | slow
        self._asked: list[SimpleQueue[str]] = [SimpleQueue() for _ in self._timetables]
        self.stopping = threading.Event()

    def run_now(self, name: str) -> None:
        """Runs the chore of that name now."""
        for asked in self._asked:
            asked.put(name)

    def start(self) -> None:
        # Apart, so that a storage that hangs makes no recurring job late.
        for timetable, asked in zip(self._timetables, self._asked, strict=True):
            background.start_thread("chores", partial(self._run, timetable, asked))

    def _run(self, timetable: Schedule, asked: SimpleQueue[str]) -> None:
        due = dict.fromkeys(timetable, began := time.monotonic())
        while True:
            with suppress(Empty):
                name = asked.get(timeout=max(0, min(due.values()) - time.monotonic()))
                due |= {it: min(at, time.monotonic()) for it, at in due.items() if it.__name__ == name}
                continue
            now, chores = time.monotonic(), []
            turn = {chore: every for chore, every in timetable.items() if due[chore] <= now}
            # On one beat, so that they share a wake and a statement.
            due |= {chore: now + it.seconds - (now - began) % it.seconds for chore, it in turn.items()}
            with _log_failures():
                chores = select_runnable(turn)
            for chore in chores:
                if self.stopping.is_set():
                    break
                with _log_failures():
                    if chore():
                        due[chore] = now
            if self.stopping.is_set():
                return


@contextmanager
def _log_failures() -> Iterator[None]:
    try:
        yield
    except (db.OperationalError, db.InterfaceError):  # the agent has said so
        db.connection.close()
    except StorageUnavailable as away:
        logger.warning("Files are not being removed. %s", away)
    except Exception:
        logger.exception("A chore failed, and will be tried again.")
        db.connection.close()

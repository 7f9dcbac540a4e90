"""Run periodic tasks, such as recurring jobs and retention, on threads beside the agent's loop.

Every host runs them, so each task must be safe to run concurrently with itself.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from django import db
from django.db.models import QuerySet
from django.db.models.functions import Now

from apps.core.db.outages import UNAVAILABLE
from apps.core.db.plan_cache import has_rows
from apps.core.storage.errors import StorageUnavailable
from apps.core.system import background
from apps.runner.models import Turn

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PeriodicTask:
    name: str
    """It appears in logs, in `Turn` rows and in `periodic_task.due` notifications."""
    function: Callable[[], object]
    """If it returns a true value, it has more to do and is called again at once."""
    interval_s: float
    only_if: QuerySet[Any] | None = None
    """Skip the task while this has no rows. Use it where a run with nothing to do takes several queries."""
    by_one_host: bool = False
    """Only one host runs it in each interval. Use it for a costly task that needs only the database."""

    def run(self) -> bool:
        """Call the function, unless it has no work or another host has this turn. Return true if more is left."""
        if self.only_if is not None and not has_rows(self.only_if):
            return False
        if self.by_one_host and not self._claim_turn():
            return False
        return bool(self.function())

    def _claim_turn(self) -> bool:
        # Slightly early, so that the host which had the last turn is in time for the next.
        due_at = Now() + timedelta(seconds=self.interval_s * 0.9)
        if Turn.objects.filter(chore=self.name, due_at__lte=Now()).update(due_at=due_at):
            return True
        _, is_first_turn = Turn.objects.get_or_create(chore=self.name, defaults={"due_at": due_at})
        return is_first_turn


class PeriodicRunner:
    """Runs each list of tasks on its own thread, so that a task which hangs delays only those in its list."""

    def __init__(self, *task_lists: Sequence[PeriodicTask]) -> None:
        self._task_lists = task_lists
        self._requests: list[SimpleQueue[str]] = [SimpleQueue() for _ in task_lists]
        self._stopped = threading.Event()

    def start(self) -> None:
        for tasks, requests in zip(self._task_lists, self._requests, strict=True):
            background.start_thread("periodic-tasks", partial(self._run, tasks, requests))

    def stop(self) -> None:
        self._stopped.set()

    def run_now(self, name: str) -> None:
        for requests in self._requests:
            requests.put(name)

    def _run(self, tasks: Sequence[PeriodicTask], requests: SimpleQueue[str]) -> None:
        started_at = time.monotonic()
        due_at = {task.name: started_at for task in tasks}
        while not self._stopped.is_set():
            task = min(tasks, key=lambda task: due_at[task.name])
            try:
                name = requests.get(timeout=max(0, due_at[task.name] - time.monotonic()))
            except Empty:
                now = time.monotonic()
                # Multiples of the interval, so that tasks fall due together and the thread wakes less often.
                due_at[task.name] = now + task.interval_s - (now - started_at) % task.interval_s
                if not self._stopped.is_set() and _run_logging_errors(task):
                    due_at[task.name] = time.monotonic()
            else:
                if name in due_at:
                    due_at[name] = min(due_at[name], time.monotonic())


def _run_logging_errors(task: PeriodicTask) -> bool:
    try:
        return task.run()
    except UNAVAILABLE:  # the agent logs the outage
        db.connection.close()
    except StorageUnavailable as error:
        logger.warning("Files are not being removed. %s", error)
    except Exception:
        logger.exception("The periodic task %s failed, and will be retried.", task.name)
        db.connection.close()
    return False

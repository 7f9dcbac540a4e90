"""The fleet's slow work, beside the agent so that a slow storage never delays its watch. Any host may do each."""

import logging
import threading
import time
from collections.abc import Callable

from django import db
from django.contrib.sessions.backends.db import SessionStore

from apps.jobs import artifacts, controls, retention

logger = logging.getLogger(__name__)

_CHORES: dict[Callable[[], object], float] = {
    controls.clear_retired: 2,
    artifacts.remove_strays: 5,
    retention.sweep: 60,
    SessionStore.clear_expired: 3600,
}
"""Each with the seconds between its runs. One that gives True has more to do, and runs again at once."""


class Chores(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="chores", daemon=True)
        self.stopping = threading.Event()

    def run(self) -> None:
        due = dict.fromkeys(_CHORES, time.monotonic())
        while not self.stopping.wait(min(due.values()) - time.monotonic()):
            chore = min(due, key=due.__getitem__)
            has_more = False
            try:
                has_more = bool(chore())
            except (db.OperationalError, db.InterfaceError):  # the agent has said so
                db.connection.close()
            except Exception:
                logger.exception("A chore failed, and will be tried again.")
                db.connection.close()
            due[chore] = time.monotonic() + (0 if has_more else _CHORES[chore])

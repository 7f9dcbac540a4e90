"""The event log, and the notifications that leave with its commits."""

import json
from typing import Any, NamedTuple

from django.contrib.auth.models import User
from django.db import connection

EVENTS_CHANNEL = "loadline_events"
"""Carries every event, to web."""
WORK_CHANNEL = "loadline_work"
"""Carries only what a host must react to."""


class Hint(NamedTuple):
    """A notification: it says what changed, and the listener reads the rest from the tables."""

    kind: str
    subject: str

    @classmethod
    def parse(cls, payload: str) -> "Hint":
        kind, _, subject = payload.partition(" ")
        return cls(kind, subject)


def log(kind: str, subject: object, /, *, actor: User | None = None, wake: bool = False, **data: Any) -> None:
    """Records a change, in the transaction that makes it. With `wake`, hosts hear of it too."""
    assert connection.in_atomic_block, "a change and its event are one transaction"
    with connection.cursor() as cursor:
        cursor.execute(
            """
            WITH logged AS (INSERT INTO core_event (kind, subject, actor, data) VALUES (%s, %s, %s, %s))
            SELECT pg_notify(channel, %s) FROM unnest(%s::text[]) AS channel
            """,
            [
                kind,
                str(subject),
                actor.username if actor else "",
                json.dumps(data, default=str),
                f"{kind} {subject}",
                [EVENTS_CHANNEL, WORK_CHANNEL] if wake else [EVENTS_CHANNEL],
            ],
        )


def wake_hosts(kind: str, subject: object) -> None:
    """Tells hosts to look again, when no state has changed that the log should keep."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_notify(%s, %s)", [WORK_CHANNEL, f"{kind} {subject}"])

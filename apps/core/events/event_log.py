"""Write and read the event log. Each event is also sent by NOTIFY when its transaction commits."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from django.contrib.auth.models import User
from django.db import connection

from apps.core import sql
from apps.core.db import raw_sql
from apps.core.models import Event, EventReader

EVENTS_CHANNEL = "loadline_events"
"""The channel on which web receives every event."""
WORK_CHANNEL = "loadline_work"
"""The channel on which hosts receive the events that they must react to."""
_READERS_BY_KIND: dict[str, list[str]] = {"job.queued": [EventReader.SIGNALS], "job.running": []}
"""Exceptions to the rule that every reader gets every event, for two events that each job records."""


class PgNotification(NamedTuple):
    """The payload of a NOTIFY. It says only what changed, and the listener reads the rest from the tables."""

    kind: str
    subject: str

    @classmethod
    def parse(cls, payload: str) -> "PgNotification":
        kind, _, subject = payload.partition(" ")
        return cls(kind, subject)


def record(kind: str, subject: object, /, *, actor: User | None = None, wake: bool = False, **data: Any) -> None:
    """Record an event, in the transaction that makes the change. With `wake`, also notify the hosts."""
    assert connection.in_atomic_block, "a change and its event are one transaction"
    record_with_change("changed AS (SELECT)", {}, kind, subject, data, actor=actor, wake=wake)


def record_with_change(
    change: str,
    params: Mapping[str, Any],
    kind: str,
    subject: object,
    data: Mapping[str, Any],
    *,
    actor: User | None = None,
    wake: bool = False,
) -> tuple[Any, ...] | None:
    """Make a change and record its event, in one statement.

    `change` is a list of common table expressions, of which one is named `changed`. Return its row, or None if it has
    none, in which case no event is recorded.
    """
    params = {**params, "event_subject": str(subject), "event_data": json.dumps(data, default=str)}
    rows = _run_with_events(f"WITH {change}, {sql.RECORD_EVENT}", params, kind, actor, wake)
    return rows[0] if rows else None


def record_each_with_change(
    change: str, params: Mapping[str, Any], kind: str, *, wake: bool = False
) -> list[tuple[Any, ...]]:
    """Make a change, record an event for each row of `changed`, and return those rows, in one statement.

    `changed` has the columns `event_subject`, `event_data` and `subject_for_hosts`. The last takes the subject's place
    in the notification to workers, which for a queued job is its id, a space and its pool.
    """
    return _run_with_events(f"WITH {change}, {sql.RECORD_EVENT_PER_ROW}", params, kind, None, wake)


def _run_with_events(
    statement: str, params: Mapping[str, Any], kind: str, actor: User | None, wake: bool
) -> list[tuple[Any, ...]]:
    event = {
        "event_kind": kind,
        "event_actor": actor.username if actor else "",
        "event_readers": "{" + ",".join(_READERS_BY_KIND.get(kind, EventReader)) + "}",
        "event_channel": EVENTS_CHANNEL,
        "event_work_channel": WORK_CHANNEL,
        "event_wakes": wake,
    }
    return [row[:-2] for row in raw_sql.fetch_all(statement, {**params, **event})]


def take_unread(reader: EventReader, limit: int) -> list[Event]:
    """Remove and return the reader's oldest unread events. A rollback makes them unread again."""
    assert connection.in_atomic_block
    return list(Event.objects.raw(sql.TAKE_UNREAD_EVENTS, [reader.value, limit]))


def notify_hosts(kind: str, subject: object) -> None:
    """Send a NOTIFY to the hosts without recording an event."""
    notify(WORK_CHANNEL, f"{kind} {subject}")


def notify(channel: str, payload: str = "") -> None:
    """Send a NOTIFY, which is delivered when the current transaction commits."""
    raw_sql.execute("SELECT pg_notify(%s, %s)", [channel, payload])

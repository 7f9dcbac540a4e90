"""Hand-written SQL for what every request or job does: authenticating a token, and recording an event."""

from django.contrib.auth.models import User

from apps.core.db.raw_sql import ModelColumns
from apps.core.models import Token

TOKEN = ModelColumns(Token, "token", only=["id", "user", "expires_at"])
TOKEN_USER = ModelColumns(User, "holder", only=["id", "username", "is_active", "is_superuser"])
VALID_TOKEN = f"""
    SELECT {TOKEN}, {TOKEN_USER} FROM core_token token JOIN auth_user holder ON holder.id = token.user_id
    WHERE digest = %s AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > statement_timestamp())
      AND holder.is_active
"""


def _record_events(subject: str, data: str, subject_for_hosts: str) -> str:
    kind = "%(event_kind)s::text || ' '"
    return f"""
        logged AS (
            INSERT INTO core_event (kind, subject, actor, data)
            SELECT %(event_kind)s::text, {subject}, %(event_actor)s, {data} FROM changed RETURNING id
        ), unread AS (
            INSERT INTO core_unread (event_id, reader) SELECT * FROM logged, unnest(%(event_readers)s::text[])
        )
        SELECT changed.*, pg_notify(%(event_channel)s, {kind} || {subject}),
               CASE WHEN %(event_wakes)s THEN pg_notify(%(event_work_channel)s, {kind} || {subject_for_hosts}) END
        FROM changed
    """


RECORD_EVENT = _record_events("%(event_subject)s::text", "%(event_data)s", "%(event_subject)s::text")
"""The end of a WITH statement, which follows a common table expression named `changed`."""
RECORD_EVENT_PER_ROW = _record_events("event_subject", "event_data", "subject_for_hosts")
"""The same, where each row of `changed` has its event's subject and data, and the subject to notify hosts with."""

TAKE_UNREAD_EVENTS = """
    WITH taken AS (
        DELETE FROM core_unread WHERE (reader, event_id) IN (
            SELECT reader, event_id FROM core_unread WHERE reader = %s
            ORDER BY event_id LIMIT %s FOR UPDATE SKIP LOCKED)
        RETURNING event_id)
    SELECT core_event.* FROM core_event JOIN taken ON id = event_id ORDER BY id
"""

EVENT_AND_CONNECTION_COUNTS = """
    SELECT last_value, (SELECT pg_stat_get_db_numbackends(oid) FROM pg_database WHERE datname = current_database())
    FROM core_event_id_seq
"""

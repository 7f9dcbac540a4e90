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

RECORD_EVENT = """
    logged AS (
        INSERT INTO core_event (kind, subject, actor, data)
        SELECT %(event_kind)s, %(event_subject)s, %(event_actor)s, %(event_data)s FROM changed RETURNING id
    ), unread AS (
        INSERT INTO core_unread (event_id, reader) SELECT * FROM logged, unnest(%(event_readers)s::text[])
    )
    SELECT changed.*, pg_notify(%(event_channel)s, %(event_payload)s),
           CASE WHEN %(event_wakes)s THEN pg_notify(%(event_work_channel)s, %(event_payload)s) END
    FROM changed
"""
"""The end of a WITH statement, which follows a common table expression named `changed`."""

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

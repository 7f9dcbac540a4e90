"""Statements that run after every job, and those that the ORM cannot express, such as data-modifying CTEs."""

# Record a lane's heartbeat, and lease its next delivery. A receiver that is not responding is probed only with
# `may_probe`. Receivers take turns in descending order of id, so that a round ends however many new ones are added.
# Returns the lease's token, the delivery's id and whether any delivery is due, or no row if the term has ended.
CLAIM_DELIVERY = """
    WITH me AS (
        SELECT * FROM notifications_lane WHERE number = %(lane)s AND term = %(term)s FOR UPDATE
    ), due AS (
        SELECT delivery.id, receiver.id AS receiver_id, receiver.is_answering
        FROM me, notifications_receiver receiver, LATERAL (
            SELECT id, is_urgent FROM notifications_delivery
            WHERE state = 'waiting' AND receiver_id = receiver.id AND lane = me.number
                AND due_at <= statement_timestamp()
            ORDER BY is_urgent DESC, due_at, id LIMIT 1) delivery
        WHERE me.leased_until <= statement_timestamp() AND receiver.aside_until <= statement_timestamp()
            AND NOT EXISTS (
                SELECT FROM notifications_lane other
                WHERE other.last_receiver = receiver.id AND other.leased_until > statement_timestamp()
                    AND (NOT receiver.is_answering
                        OR other.leased_until - %(lease)s + %(slow)s < statement_timestamp()))
        ORDER BY delivery.is_urgent DESC, receiver.id >= me.last_receiver, receiver.id DESC LIMIT 1
    ), next AS (
        SELECT * FROM due WHERE is_answering OR %(may_probe)s
    ), counted AS (
        UPDATE notifications_delivery SET attempts = attempts + 1 WHERE id = (SELECT id FROM next)
    )
    UPDATE notifications_lane lane SET
        heard_at = statement_timestamp(),
        sends = lane.sends + (next.id IS NOT NULL)::int,
        last_receiver = coalesce(next.receiver_id, lane.last_receiver),
        leased_until = CASE WHEN next.id IS NULL THEN lane.leased_until ELSE statement_timestamp() + %(lease)s END
    FROM me LEFT JOIN next ON true WHERE lane.number = me.number
    RETURNING lane.sends, next.id, EXISTS (SELECT FROM due)
"""

# Release a lane's lease and mark its delivery as delivered, unless the lane has begun another send.
MARK_DELIVERED = """
    WITH freed AS (
        UPDATE notifications_lane SET leased_until = statement_timestamp() WHERE number = %s AND sends = %s
        RETURNING number)
    UPDATE notifications_delivery
    SET state = 'delivered', ended_at = statement_timestamp(), reason = '', error = '', sealed_url = NULL
    FROM freed WHERE id = %s
"""

# Returns whether there are events to dispatch, whether a delivery is due, and whether a supervisor holds the term.
QUEUE_STATE = """
    SELECT
        EXISTS (SELECT FROM core_unread WHERE reader = 'notifications'),
        EXISTS (
            SELECT FROM notifications_receiver receiver, LATERAL (
                SELECT FROM notifications_delivery
                WHERE state = 'waiting' AND receiver_id = receiver.id AND due_at <= statement_timestamp()
                LIMIT 1) delivery
            WHERE aside_until <= statement_timestamp()),
        EXISTS (SELECT FROM notifications_term WHERE lapses_at > statement_timestamp())
"""

# Returns the event patterns of each enabled subscription, and whether any of the given jobs has a webhook.
POSSIBLE_RECEIVERS = """
    SELECT
        (SELECT json_agg(events) FROM notifications_subscription WHERE enabled),
        EXISTS (
            SELECT FROM unnest((SELECT %s::uuid[])) AS job (id)
            WHERE (SELECT encrypted_webhook IS NOT NULL FROM jobs_jobinput WHERE job_id = job.id))
"""

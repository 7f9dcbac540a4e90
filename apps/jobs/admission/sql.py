"""Hand-written SQL for queueing new jobs."""

from apps.core.db.raw_sql import ModelColumns
from apps.jobs.models import Job
from apps.jobs.sql import queue_length
from apps.policies.models import WorkloadClass

JOB_WITHOUT_RESULT = ModelColumns(Job, "job", without=["result"])
JOBS_BY_IDEMPOTENCY_KEY = f"""
    SELECT found.* FROM json_array_elements_text(%(keys)s) AS given (key), LATERAL (
        SELECT {JOB_WITHOUT_RESULT} FROM jobs_job job
        WHERE submitter_id = %(submitter)s AND idempotency_key = given.key AND idempotency_key <> '' LIMIT 1) found
"""
"""The LIMIT makes PostgreSQL look up each key in the index, whatever its statistics say about the submitter."""

CLASS_QUEUE_BOUND = ModelColumns(WorkloadClass, "class", only=["id", "name", "mode", "queue_max_jobs"])
_CLASSES = f"SELECT {CLASS_QUEUE_BOUND} FROM policies_workloadclass class"
LOCK_CLASS = f"{_CLASSES} WHERE id = %s FOR NO KEY UPDATE"
LOCK_UNLOCKED_CLASSES = f"{_CLASSES} WHERE id = ANY(%s::bigint[]) FOR NO KEY UPDATE SKIP LOCKED"
LOCK_CLASS_FOR_KEY_SHARE = "SELECT FROM policies_workloadclass WHERE id = %s FOR KEY SHARE"

JOB_COLUMN_TYPES = {
    "id": "uuid",
    **dict.fromkeys(("workload_class_id", "region_id", "profile_id", "identity_id", "submitter_id"), "bigint"),
    "idempotency_key": "text",
    "request_digest": "text",
    "retry_of_id": "uuid",
    "recurring_job_id": "bigint",
    "timeout_s": "float",
    "repeatable": "boolean",
    "is_behind": "boolean",
}
_JOB_COLUMNS = ", ".join(JOB_COLUMN_TYPES)
INSERT_JOBS = f"""
    accepted AS (
        SELECT new.*, created, greatest(created, to_timestamp(not_before)) AS due
        FROM json_to_recordset(%(jobs)s) AS new (
                {", ".join(f"{column} {kind}" for column, kind in JOB_COLUMN_TYPES.items())},
                position integer, not_before float, max_wait_s float, max_queued bigint, event_data jsonb, pool text),
            LATERAL (SELECT statement_timestamp() + position * interval '1 microsecond' AS created) stamp
        WHERE {queue_length("new.workload_class_id")} < max_queued
    ), job AS (
        INSERT INTO jobs_job (
            {_JOB_COLUMNS}, created_at, queued_at, due_at, start_by,
            state, attempt_count, is_startup_check, warnings, error_code, artifacts_removed,
            diagnostics_removed, input_removed)
        SELECT {_JOB_COLUMNS}, created, due, due, due + make_interval(secs => max_wait_s),
            'queued', 0, false, '[]', '', false, false, false
        FROM accepted
    ), changed AS (
        SELECT id::text AS event_subject, event_data, id::text || ' ' || pool AS subject_for_hosts,
            created, due, due + make_interval(secs => max_wait_s)
        FROM accepted
    )
"""
"""Inserts each job whose class has fewer than its `max_queued` jobs. Their times differ, which keeps their order."""
INSERT_INPUT = """
    INSERT INTO jobs_jobinput (
        job_id, wrapped_key, encrypted_work, encrypted_html, encrypted_webhook, html_bytes, terms, acts)
    VALUES (%(job)s, %(wrapped_key)b, %(encrypted_work)b, %(encrypted_html)b, %(encrypted_webhook)b, %(html_bytes)s,
        %(terms)s, %(acts)s)
"""

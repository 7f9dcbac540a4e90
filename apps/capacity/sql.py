"""The planner's statements that the ORM cannot express: a limited subquery for each class, and server settings."""

from apps.jobs.sql import IS_QUEUED_WITHOUT_TRIALS

# Running attempts count with their time so far. Otherwise a class of long jobs would have no mean until one ended.
CLASS_HISTORY = """
    SELECT class.id,
           (SELECT avg(held_s)::float FROM (
                SELECT extract(epoch FROM coalesce(finished_at, statement_timestamp()) - started_at) AS held_s
                FROM jobs_attempt WHERE counts_for_id = class.id ORDER BY started_at DESC LIMIT %(sample)s / 5) last),
           (SELECT avg((identity_id IS NOT NULL)::int)::float FROM (
                SELECT identity_id, trial_host_id
                -- ANY forces the index by class. With `=`, a rare class can scan the index of all jobs.
                FROM jobs_job WHERE workload_class_id = ANY(ARRAY[class.id])
                ORDER BY workload_class_id DESC, created_at DESC LIMIT %(sample)s) last
            WHERE trial_host_id IS NULL),
           (SELECT count(*) FROM identities_identity WHERE workload_class_id = class.id)
    FROM policies_workloadclass class WHERE class.id = ANY(%(classes)s)
"""

# A full sample covers less than the window, so its jobs are divided by the time that it does cover.
ARRIVAL_RATES = """
    SELECT class.id, job.identity_id, (count(*) / min(job.span_s))::float
    FROM policies_workloadclass class, LATERAL (
        SELECT *, CASE WHEN count(*) OVER () < %(sample)s THEN %(window)s
                       ELSE greatest(1, extract(epoch FROM statement_timestamp() - min(created_at) OVER ()))
                  END AS span_s
        FROM (SELECT identity_id, region_id, trial_host_id, state, created_at, queued_at FROM jobs_job
              WHERE workload_class_id = class.id
                AND created_at > statement_timestamp() - make_interval(secs => %(window)s)
              ORDER BY created_at DESC LIMIT %(sample)s) last) job
    WHERE class.id = ANY(%(classes)s) AND job.region_id = %(region)s AND job.trial_host_id IS NULL
      AND job.state <> 'cancelled' AND job.queued_at <= statement_timestamp()
    GROUP BY 1, 2
"""

QUEUED_COUNTS = f"""
    SELECT class.id, job.identity_id, count(*)
    FROM policies_workloadclass class, LATERAL (
        SELECT identity_id FROM jobs_job
        WHERE {IS_QUEUED_WITHOUT_TRIALS} AND workload_class_id = class.id AND region_id = %(region)s
          AND queued_at <= statement_timestamp()
        ORDER BY queued_at LIMIT %(max_counted)s) job
    WHERE class.id = ANY(%(classes)s) GROUP BY 1, 2
"""

AVAILABLE_CONNECTIONS = """
    SELECT current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
"""

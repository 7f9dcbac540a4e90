"""Which queued jobs could start now, as far as their own times and identities go."""

from datetime import datetime

from django.db import connection

from apps.jobs.models import Job

# An identity's jobs go one at a time and in order: an earlier one that waits for its retry holds back the rest.
_STARTABLE = """
    FROM jobs_job job
    WHERE job.state = 'queued' AND job.trial_host_id IS NULL
      AND job.workload_class_id = {workload_class} AND job.region_id = %(region)s
      AND job.queued_at <= statement_timestamp() AND job.due_at <= statement_timestamp()
      AND job.start_by > statement_timestamp()
      AND (job.identity_id IS NULL OR (
          NOT EXISTS (SELECT FROM jobs_lease lease WHERE lease.identity_id = job.identity_id AND lease.ended_at IS NULL)
          AND NOT EXISTS (
              SELECT FROM jobs_job earlier
              WHERE earlier.identity_id = job.identity_id AND earlier.state = 'queued'
                AND (earlier.queued_at, earlier.created_at) < (job.queued_at, job.created_at))))
    ORDER BY job.queued_at, job.created_at
"""
_HEADS = f"""
    SELECT class.id, min(head.queued_at), count(*)
    FROM policies_workloadclass class,
         LATERAL (SELECT job.queued_at {_STARTABLE.format(workload_class="class.id")} LIMIT %(most)s) head
    WHERE class.mode <> 'paused'
    GROUP BY class.id ORDER BY 2
"""
_TAKE = f"SELECT job.* {_STARTABLE.format(workload_class='%(class)s')} LIMIT 1 FOR NO KEY UPDATE OF job SKIP LOCKED"


def heads(region_id: int, most: int = 1) -> dict[int, tuple[datetime, int]]:
    """By class, the longest wait first: since when its first job has waited, and its jobs, counted up to `most`."""
    with connection.cursor() as cursor:
        cursor.execute(_HEADS, {"region": region_id, "most": most})
        return {class_id: (since, count) for class_id, since, count in cursor}


def take(class_id: int, region_id: int) -> Job | None:
    """Locks the class's first job that no other host is taking."""
    return next(iter(Job.objects.raw(_TAKE, {"class": class_id, "region": region_id})), None)

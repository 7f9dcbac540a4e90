"""Hand-written SQL for the statements that every job runs: admit, claim, start, renew, finish, and the API's reads.

A statement with a CTE named `changed` is run by `event_log.record_with_change`, which adds the INSERT of its event.
"""

from typing import NamedTuple

from django.contrib.auth.models import User

from apps.core.db.raw_sql import ModelColumns
from apps.fleet.models import Host
from apps.fleet.sql import GROUP_IS_SERVING, HOST
from apps.identities.models import Identity
from apps.jobs.models import Artifact, Attempt, Job, JobInput, Lease, RecurringJob
from apps.machine import sandbox
from apps.policies.models import ClassRoute, IsolationPolicy, Profile, Region, Release, Route, WorkloadClass
from apps.policies.sql import access_has_expired, active_release_id, approved_profile_ids

# The SQL forms of `Job.objects.queued()` and `.without_trials()`. A test compares each with the ORM.

IS_QUEUED = "state = 'queued'"
IS_QUEUED_FOR_CLAIMS = "finished_at IS NULL AND state <> 'running'"
"""The same rows as IS_QUEUED, in a form that matches only the partial indexes that were made for claims.

PostgreSQL's statistics usually date from an empty queue, so any index on `state = 'queued'` looks equally good to it.
"""
_IS_NOT_TRIAL = "trial_host_id IS NULL"
IS_QUEUED_WITHOUT_TRIALS = f"{IS_QUEUED} AND {_IS_NOT_TRIAL}"
_QUEUED_JOBS = f"FROM jobs_job WHERE {IS_QUEUED_FOR_CLAIMS} AND {_IS_NOT_TRIAL}"


def queue_length(class_id: str) -> str:
    """Return the SQL for a class's queued jobs in every region, due or not, without trial jobs."""
    return f"(SELECT coalesce(sum(jobs), 0) FROM jobs_tally WHERE class_id = {class_id})"


# Columns that several statements select. A caller reads them from a row in the order of the SELECT list.

JOB = ModelColumns(Job, "job")
ARTIFACT = ModelColumns(Artifact, "artifact")
ISOLATION = ModelColumns(IsolationPolicy, "isolation")
PROFILE_NAME = ModelColumns(Profile, "profile", only=["id", "name"])
PROFILE_FOR_ADMISSION = ModelColumns(Profile, "profile", only=["id", "name", "width", "height", "scale", "touch"])
REGION = ModelColumns(Region, "region")
ROUTE = ModelColumns(Route, "route")

# Admission

CLASS_FOR_ADMISSION = ModelColumns(
    WorkloadClass,
    "class",
    only=[
        *("id", "name", "owner", "isolation", "profile", "mode", "weight", "function"),
        *("timeout_s", "max_timeout_s", "changed_limits", "queue_max_jobs", "queue_max_age_s"),
    ],
)
CLASS_POLICY = f"""
    SELECT {REGION}, {ROUTE},
        {approved_profile_ids("class.id", "region.id", active_release_id("class.id", "region.id"))},
        {CLASS_FOR_ADMISSION}, {ISOLATION}, {PROFILE_FOR_ADMISSION}
    FROM policies_workloadclass class
    JOIN policies_isolationpolicy isolation ON isolation.id = class.isolation_id
    JOIN policies_profile profile ON profile.id = class.profile_id
    LEFT JOIN policies_classroute class_route ON class_route.workload_class_id = class.id
    LEFT JOIN policies_region region ON region.id = class_route.region_id
    LEFT JOIN policies_route route ON route.id = class_route.route_id
    WHERE class.name = %s ORDER BY class_route.position
"""

# Backpressure

SLOT_USAGE = """
    WITH recent AS (
        SELECT extract(epoch FROM coalesce(finished_at, statement_timestamp()) - started_at)::float AS held_s
        FROM jobs_attempt
        WHERE counts_for_id = %(class)s AND error_kind <> 'infrastructure'
          AND started_at > statement_timestamp() - interval '2 hours'
        ORDER BY started_at DESC LIMIT {max_attempts}
    ), holders AS (
        SELECT class.id, class.weight, attempt.host_id, count(*) AS slots
        FROM jobs_lease lease
        JOIN jobs_attempt attempt ON attempt.id = lease.attempt_id
        JOIN policies_workloadclass class ON class.id = attempt.counts_for_id
        WHERE lease.released_at IS NULL AND attempt.host_id = ANY((SELECT %(hosts)s::bigint[])::bigint[])
        GROUP BY class.id, attempt.host_id
    )
    SELECT (SELECT (sum(held_s) - max(held_s)) / (count(*) - 1) FROM recent HAVING count(*) >= %(min_attempts)s),
           (SELECT json_agg(json_build_array(id, weight, host_id, slots)) FROM holders)
"""
"""The mean time that the class's recent attempts held a slot, without the longest, and who holds the hosts' slots.

A running attempt counts with its time so far, so that a slowdown shows before it ends. If the LIMIT were a parameter,
or the hosts a plain array, PostgreSQL would plan the statement on every call.
"""
MAX_SCHEDULED = 1000
"""From this many jobs that are not due yet, the due jobs are counted instead of subtracting these from the tally."""
_TALLY = "SELECT identity_id, jobs FROM jobs_tally WHERE class_id = %(class)s AND region_id = %(region)s"
_BACKLOG = """
    coalesce(sum(CASE identity_id WHEN 0 THEN jobs ELSE least(jobs, 1) END), 0)::bigint,
    coalesce(sum(jobs) FILTER (WHERE identity_id = %(identity)s::bigint), 0)::bigint
    FROM (SELECT identity_id, sum(jobs) AS jobs FROM due GROUP BY identity_id) by_identity
"""
_SCHEDULED_JOBS = f"{_QUEUED_JOBS} AND region_id = %(region)s AND queued_at > statement_timestamp()"
BACKLOG_IF_ALL_WERE_DUE = f"WITH due AS ({_TALLY}) SELECT {queue_length('%(class)s')}, {_BACKLOG}"
BACKLOG_MINUS_SCHEDULED = f"""
    WITH tally AS ({_TALLY}), scheduled AS (
        (SELECT 0 AS identity_id {_SCHEDULED_JOBS}
         AND workload_class_id = %(class)s AND NOT is_behind AND identity_id IS NULL
         ORDER BY queued_at LIMIT {MAX_SCHEDULED})
        UNION ALL
        SELECT waiting.identity_id
        FROM (SELECT DISTINCT identity_id FROM tally WHERE identity_id <> 0) waiting, LATERAL (
            SELECT {_SCHEDULED_JOBS} AND identity_id = waiting.identity_id
            ORDER BY finished_at, queued_at LIMIT {MAX_SCHEDULED}) later
        LIMIT {MAX_SCHEDULED}
    ), due AS (SELECT * FROM tally UNION ALL SELECT identity_id, -1 FROM scheduled)
    SELECT (SELECT count(*) FROM scheduled), {_BACKLOG}
"""
BACKLOG_BY_COUNTING = f"""
    WITH due AS (
        SELECT coalesce(identity_id, 0) AS identity_id, 1 AS jobs FROM jobs_job
        WHERE {IS_QUEUED_WITHOUT_TRIALS} AND workload_class_id = %(class)s AND region_id = %(region)s
          AND queued_at <= statement_timestamp())
    SELECT {_BACKLOG}
"""
FIRST_DUE_IN_S = f"""
    SELECT extract(epoch FROM min(first.queued_at) - statement_timestamp())::float
    FROM (SELECT DISTINCT region_id FROM jobs_tally WHERE class_id = %(class)s) tally, LATERAL (
        SELECT queued_at {_QUEUED_JOBS}
        AND NOT is_behind AND workload_class_id = %(class)s AND region_id = tally.region_id
        ORDER BY queued_at LIMIT 1) first
"""

# The queue of an identity. Its jobs run one at a time and in order, so one that waits for a retry holds back the rest.
# `_IS_NEXT_OF_IDENTITY` enforces that. `Job.is_behind` only lets claims skip a backlog: it is set only while an earlier
# job of the identity is queued that is not behind.

_FIRST = "ORDER BY finished_at, queued_at, created_at LIMIT 1"
_IS_NEXT_OF_IDENTITY = f"""
    (job.queued_at, job.created_at) = (
        SELECT queued_at, created_at {_QUEUED_JOBS} AND identity_id = job.identity_id {_FIRST})
"""
NEW_JOB_IS_BEHIND = f"""
    SELECT NOT is_behind AND queued_at <= greatest(statement_timestamp(), %s::timestamptz)
    {_QUEUED_JOBS} AND identity_id = %s {_FIRST} FOR SHARE SKIP LOCKED
"""
"""The lock keeps the identity's first job from leaving the queue before it can see the new job.

A locked job is skipped, because admission holds the class's lock and must not wait for a frozen host's claim.
"""
ADVANCE_IDENTITY_QUEUE = f"""
    UPDATE jobs_job SET is_behind = false WHERE id = (
        SELECT following.id FROM jobs_job dequeued, LATERAL (
            SELECT id {_QUEUED_JOBS} AND identity_id = dequeued.identity_id
            AND (queued_at, created_at) >= (dequeued.queued_at, dequeued.created_at)
            {_FIRST} FOR NO KEY UPDATE) following
        WHERE dequeued.id = %s AND NOT dequeued.is_behind)
"""

# Claims


class QueueStatements(NamedTuple):
    """The statements that read one kind of queue. See `claimable.JobQueue`."""

    waiting_since: str
    count_waiting: str
    lock_next: str


def _build_queue_statements(job_filter: str, identity_filter: str, class_filter: str) -> QueueStatements:
    def claimable_jobs(class_id: str) -> str:
        return f"""
            FROM jobs_job job
            WHERE {IS_QUEUED_FOR_CLAIMS} AND job.workload_class_id = {class_id} AND {job_filter}
              AND job.queued_at <= statement_timestamp() AND job.due_at <= statement_timestamp()
              AND job.start_by > statement_timestamp()
              AND (job.identity_id IS NULL OR (
                  NOT EXISTS (SELECT FROM jobs_lease WHERE identity_id = job.identity_id AND ended_at IS NULL)
                  AND {identity_filter}))
            ORDER BY job.queued_at, job.created_at
        """

    def waiting_by_class(limit: str) -> str:
        return f"""
            SELECT class.id, min(head.queued_at), count(*)
            FROM policies_workloadclass class,
                LATERAL (SELECT job.queued_at {claimable_jobs("class.id")} LIMIT {limit}) head
            WHERE {class_filter} GROUP BY class.id ORDER BY 2
        """

    lock_next = f"SELECT {JOB} {claimable_jobs('%(class)s')} LIMIT 1 FOR NO KEY UPDATE OF job SKIP LOCKED"
    return QueueStatements(waiting_by_class("1"), waiting_by_class("%(limit)s"), lock_next)


_IN_REGION = f"{_IS_NOT_TRIAL} AND job.region_id = %(region)s AND NOT job.is_behind"
_NEEDS_NO_SANDBOX = f"""(job.attempt_count = 0 OR NOT EXISTS (
    SELECT FROM jobs_attempt attempt WHERE attempt.job_id = job.id AND attempt.error_code = '{sandbox.UNAVAILABLE}'))
"""
_CLASS_IS_NOT_PAUSED = "class.mode <> 'paused'"
REGION_QUEUE = _build_queue_statements(_IN_REGION, _IS_NEXT_OF_IDENTITY, _CLASS_IS_NOT_PAUSED)
REGION_QUEUE_WITHOUT_SANDBOX = _build_queue_statements(
    f"{_IN_REGION} AND {_NEEDS_NO_SANDBOX}", _IS_NEXT_OF_IDENTITY, _CLASS_IS_NOT_PAUSED
)
TRIAL_QUEUE = _build_queue_statements(
    "job.trial_host_id = %(host)s AND coalesce(job.reservation_id, 0) = %(reservation)s", "true", "true"
)

LOCK_HOST = f"SELECT {HOST}, statement_timestamp() FROM fleet_host host WHERE id = %s FOR NO KEY UPDATE"
GROUPS_WITH_SLOTS = f"""
    SELECT id, release_id, pool, coalesce(sandboxed, false),
           coalesce(reservation_id, 0) = %(reservation)s AND {GROUP_IS_SERVING}
               AND heartbeat_at > statement_timestamp() - make_interval(secs => %(max_age)s),
           (SELECT json_agg(json_build_array(
                       (SELECT workload_class_id FROM jobs_job WHERE id = lease.job_id),
                       (SELECT extract(epoch FROM statement_timestamp() - started_at)
                        FROM jobs_attempt WHERE id = lease.attempt_id)))
            FROM jobs_lease lease WHERE group_id = fleet_group.id AND released_at IS NULL)
    FROM fleet_group WHERE host_id = %(host)s AND state <> 'closed' ORDER BY id
"""
CLASS_ROUTE = ModelColumns(ClassRoute, "class_route")
CLASS_FOR_CLAIM = ModelColumns(WorkloadClass, "class", without=["representative"])
OWNER = ModelColumns(User, "owner", only=["id", "username"])
CLASS_ROUTES = f"""
    SELECT {CLASS_ROUTE}, {ROUTE}, {REGION}, {CLASS_FOR_CLAIM}, {ISOLATION}, {OWNER}
    FROM policies_classroute class_route
    JOIN policies_route route ON route.id = class_route.route_id
    JOIN policies_region region ON region.id = class_route.region_id
    JOIN policies_workloadclass class ON class.id = class_route.workload_class_id
    JOIN policies_isolationpolicy isolation ON isolation.id = class.isolation_id
    JOIN auth_user owner ON owner.id = class.owner_id
    WHERE class_route.region_id = %s AND class_route.workload_class_id = ANY(%s::bigint[])
"""

# Starting, renewing and finishing an attempt

PROFILE = ModelColumns(Profile, "profile")
SUBMITTER = ModelColumns(User, "submitter")
INPUT = ModelColumns(JobInput, "input", only=["job", "wrapped_key", "encrypted_work", "encrypted_html"])
START_CHECKS = f"""
    SELECT {PROFILE}, {SUBMITTER}, {INPUT}, statement_timestamp(),
        profile.id = ANY({approved_profile_ids("%(class)s", "%(region)s", "%(release)s", "%(active)s")}),
        {access_has_expired("submitter.id")}
    FROM policies_profile profile, auth_user submitter, jobs_jobinput input
    WHERE profile.id = %(profile)s AND submitter.id = %(submitter)s AND input.job_id = %(job)s
"""
"""One statement, so that a profile cannot be edited between the check of its approval and the read of its fields."""
ATTEMPT = ModelColumns(Attempt, "attempt")
LEASE = ModelColumns(Lease, "lease")
START_ATTEMPT = f"""
    job AS (
        UPDATE jobs_job SET state = 'running', attempt_count = attempt_count + 1 WHERE id = %(job)s
        RETURNING id, attempt_count, identity_id,
                  statement_timestamp() + make_interval(secs => timeout_s + %(cleanup_s)s) AS deadline
    ), attempt AS (
        INSERT INTO jobs_attempt (job_id, number, counts_for_id, host_id, group_id, release_id, route_id, assignment,
                                  boundary, timings_ms, traffic, error_kind, error_code, has_stray_files)
        SELECT id, attempt_count, %(counts_for)s, %(host)s, %(group)s, %(release)s, %(route)s, %(assignment)s,
               %(boundary)s, %(waits)s, '{{}}', '', '', false
        FROM job RETURNING *
    ), lease AS (
        INSERT INTO jobs_lease (attempt_id, job_id, identity_id, group_id, context, expires_at, deadline_at, fenced)
        SELECT attempt.id, job.id, identity_id, group_id, 'pending',
               least(statement_timestamp() + make_interval(secs => %(lease_s)s), deadline), deadline, false
        FROM job, attempt RETURNING *
    ), changed AS (SELECT {ATTEMPT}, {LEASE} FROM attempt, lease)
"""
RENEW_LEASES = """
    UPDATE jobs_lease lease
    SET expires_at = least(statement_timestamp() + make_interval(secs => %s), deadline_at), context = held.context
    FROM jobs_job job, unnest(%s::bigint[], %s::text[]) AS held (id, context)
    WHERE lease.id = held.id AND job.id = lease.job_id AND ended_at IS NULL AND expires_at > clock_timestamp()
    RETURNING lease.id, expires_at - statement_timestamp(), job.cancel_requested_at IS NOT NULL
"""
END_LEASE = f"""
    UPDATE jobs_lease lease
    SET ended_at = statement_timestamp(), released_at = CASE WHEN %(is_closed)s THEN statement_timestamp() END,
        context = CASE WHEN %(is_closed)s THEN 'closed' ELSE 'closing' END
    WHERE id = %(lease)s AND ended_at IS NULL AND expires_at > statement_timestamp()
    RETURNING ended_at, (SELECT {GROUP_IS_SERVING} FROM fleet_group WHERE id = lease.group_id)
"""
MARK_SUCCEEDED = """
    changed AS (
        UPDATE jobs_job
        SET state = 'succeeded', finished_at = statement_timestamp(), result = %(result)s, warnings = %(warnings)s
        WHERE id = %(job)s AND finished_at IS NULL RETURNING id)
"""
CLOSE_ATTEMPT = """
    WITH files AS (
        INSERT INTO jobs_artifact (job_id, name, purpose, content_type, bytes, key)
        SELECT %(job)s, * FROM json_to_recordset(%(files)s)
            AS file (name text, purpose text, content_type text, bytes bigint, key text))
    UPDATE jobs_attempt
    SET finished_at = statement_timestamp(), has_stray_files = %(has_stray_files)s, timings_ms = %(timings)s,
        traffic = %(traffic)s, error_kind = %(error_kind)s, error_code = %(error_code)s, warm = %(warm)s
    WHERE id = %(attempt)s
"""

# The API's reads of a job. A client makes them for every job, and through the ORM they take four times the CPU.

JOB_RELATIONS: dict[str, ModelColumns] = {
    "workload_class": ModelColumns(WorkloadClass, "class", only=["id", "name", "owner"]),
    "region": REGION,
    "profile": PROFILE_NAME,
    "submitter": ModelColumns(User, "submitter", only=["id", "username"]),
    "identity": ModelColumns(Identity, "identity", only=["id", "name"]),
    "recurring_job": ModelColumns(RecurringJob, "recurring", only=["id", "name"]),
}
JOB_DETAIL = f"""
    SELECT {JOB}, {", ".join(map(str, JOB_RELATIONS.values()))}, (SELECT id FROM jobs_job WHERE retry_of_id = job.id)
    FROM jobs_job job
    JOIN policies_workloadclass class ON class.id = job.workload_class_id
    JOIN policies_region region ON region.id = job.region_id
    JOIN policies_profile profile ON profile.id = job.profile_id
    JOIN auth_user submitter ON submitter.id = job.submitter_id
    LEFT JOIN identities_identity identity ON identity.id = job.identity_id
    LEFT JOIN jobs_recurringjob recurring ON recurring.id = job.recurring_job_id
    WHERE job.id = %s
"""
ATTEMPT_WITHOUT_TRAFFIC = ModelColumns(Attempt, "attempt", without=["traffic"])
HOST_NAME = ModelColumns(Host, "host", only=["id", "name"])
RELEASE_NAME = ModelColumns(Release, "release", only=["id", "name"])
JOB_ATTEMPTS = f"""
    SELECT {ATTEMPT_WITHOUT_TRAFFIC}, {HOST_NAME}, {RELEASE_NAME} FROM jobs_attempt attempt
    JOIN fleet_host host ON host.id = attempt.host_id
    JOIN policies_release release ON release.id = attempt.release_id
    WHERE attempt.job_id = %s ORDER BY attempt.number
"""
JOB_ARTIFACTS = f"SELECT {ARTIFACT} FROM jobs_artifact artifact WHERE job_id = %s ORDER BY id"
JOB_OUTCOME = ModelColumns(Job, "job", only=["id", "state", "error", "warnings"])
JOB_WITH_OUTPUT = f"""
    SELECT {JOB_OUTCOME}, {ARTIFACT} FROM jobs_job job
    LEFT JOIN jobs_artifact artifact ON artifact.job_id = job.id AND artifact.purpose = 'output'
    WHERE job.id = %s
"""
ROUTE_CEILINGS = ModelColumns(Route, "route", only=["id", "max_jobs", "max_starts_per_minute"])
CLASS_MODE = ModelColumns(WorkloadClass, "class", only=["id", "mode", "isolation"])
WAITING_JOBS = f"""
    SELECT job.id, job.workload_class_id, job.region_id, job.due_at > statement_timestamp(),
        job.identity_id IS NOT NULL AND (
            coalesce((SELECT job_id <> job.id FROM jobs_lease
                      WHERE identity_id = job.identity_id AND ended_at IS NULL), false)
            OR coalesce((SELECT queued_at < job.queued_at {_QUEUED_JOBS} AND identity_id = job.identity_id
                         ORDER BY finished_at, queued_at LIMIT 1), false)),
        {ROUTE_CEILINGS}, {CLASS_MODE}, {ISOLATION}
    FROM jobs_job job
    JOIN policies_workloadclass class ON class.id = job.workload_class_id
    JOIN policies_isolationpolicy isolation ON isolation.id = class.isolation_id
    LEFT JOIN policies_classroute class_route
        ON class_route.workload_class_id = class.id AND class_route.region_id = job.region_id
    LEFT JOIN policies_route route ON route.id = class_route.route_id
    WHERE job.id = ANY((SELECT %s::uuid[])::uuid[])
"""

# Retention

DELETE_OLD_EVENTS = """
    DELETE FROM core_event WHERE id = ANY(ARRAY(
        SELECT oldest.id FROM unnest(%s::text[]) AS routine (kind), LATERAL (
            SELECT id, at FROM core_event WHERE kind = ANY(ARRAY[routine.kind]) ORDER BY kind, id LIMIT %s) oldest
        WHERE at < statement_timestamp() - make_interval(secs => %s)))
"""
"""With the ORM's plain `kind = ...`, PostgreSQL may scan the whole log by id in search of a rare kind."""

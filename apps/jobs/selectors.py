"""Reading one job with few statements, for the API requests that clients make for every job."""

from uuid import UUID

from django.contrib.auth.models import User

from apps.core.db import raw_sql
from apps.core.errors import NotFound
from apps.fleet.models import Host
from apps.identities.models import Identity
from apps.jobs.models import Artifact, Attempt, Job, RecurringJob
from apps.policies.models import Profile, Region, Release, WorkloadClass

_NAME = ("id", "name")
_JOB = raw_sql.ModelColumns(Job, "job")
_RELATED: dict[str, raw_sql.ModelColumns] = {
    "workload_class": raw_sql.ModelColumns(WorkloadClass, "class", only=[*_NAME, "owner"]),
    "region": raw_sql.ModelColumns(Region, "region"),
    "profile": raw_sql.ModelColumns(Profile, "profile", only=_NAME),
    "submitter": raw_sql.ModelColumns(User, "submitter", only=["id", "username"]),
    "identity": raw_sql.ModelColumns(Identity, "identity", only=_NAME),
    "recurring_job": raw_sql.ModelColumns(RecurringJob, "recurring", only=_NAME),
}
_WHOLE = f"""
    SELECT {_JOB}, {", ".join(map(str, _RELATED.values()))}, (SELECT id FROM jobs_job WHERE retry_of_id = job.id)
    FROM jobs_job job
    JOIN policies_workloadclass class ON class.id = job.workload_class_id
    JOIN policies_region region ON region.id = job.region_id
    JOIN policies_profile profile ON profile.id = job.profile_id
    JOIN auth_user submitter ON submitter.id = job.submitter_id
    LEFT JOIN identities_identity identity ON identity.id = job.identity_id
    LEFT JOIN jobs_recurringjob recurring ON recurring.id = job.recurring_job_id
    WHERE job.id = %s
"""
_ATTEMPT = raw_sql.ModelColumns(Attempt, "attempt", without=["traffic"])
_HOST = raw_sql.ModelColumns(Host, "host", only=_NAME)
_RELEASE = raw_sql.ModelColumns(Release, "release", only=_NAME)
_ATTEMPTS = f"""
    SELECT {_ATTEMPT}, {_HOST}, {_RELEASE} FROM jobs_attempt attempt
    JOIN fleet_host host ON host.id = attempt.host_id
    JOIN policies_release release ON release.id = attempt.release_id
    WHERE attempt.job_id = %s ORDER BY attempt.number
"""
_ARTIFACT = raw_sql.ModelColumns(Artifact, "artifact")
_ARTIFACTS = f"SELECT {_ARTIFACT} FROM jobs_artifact artifact WHERE job_id = %s ORDER BY id"
_END = raw_sql.ModelColumns(Job, "job", only=["id", "state", "error", "warnings"])
_WITH_OUTPUT = f"""
    SELECT {_END}, {_ARTIFACT} FROM jobs_job job
    LEFT JOIN jobs_artifact artifact ON artifact.job_id = job.id AND artifact.purpose = 'output'
    WHERE job.id = %s
"""
_NOT_FOUND_MESSAGE = "There is nothing at this address."


def get_job_detail(job_id: UUID) -> Job:
    """Return a job with its related rows' names, plus `retried_as`, `all_attempts` and `all_artifacts`."""
    if not (rows := raw_sql.fetch_all(_WHOLE, [job_id])):
        raise NotFound(_NOT_FOUND_MESSAGE)
    row = iter(rows[0])
    job = _JOB.read(row)
    for relation, columns in _RELATED.items():
        if (related := columns.read(row)).pk is not None:
            setattr(job, relation, related)
    attempts = raw_sql.fetch_all(_ATTEMPTS, [job_id]) if job.attempt_count else []
    artifacts = raw_sql.fetch_all(_ARTIFACTS, [job_id]) if job.has_ended else []
    vars(job).update(
        retried_as=next(row),
        all_attempts=[_read_attempt(values) for values in attempts],
        all_artifacts=[_ARTIFACT.read(iter(values)) for values in artifacts],
    )
    return job


def _read_attempt(values: tuple[object, ...]) -> Attempt:
    row = iter(values)
    attempt = _ATTEMPT.read(row)
    attempt.host, attempt.release = _HOST.read(row), _RELEASE.read(row)
    return attempt


def get_job_with_output(job_id: UUID) -> Job:
    """Return a job's state, error and warnings, with its output artifact (or None) as `output`."""
    if not (rows := raw_sql.fetch_all(_WITH_OUTPUT, [job_id])):
        raise NotFound(_NOT_FOUND_MESSAGE)
    row = iter(rows[0])
    job, output = _END.read(row), _ARTIFACT.read(row)
    vars(job)["output"] = output if output.pk else None
    return job

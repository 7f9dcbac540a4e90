"""Reading one job with few statements, for the API requests that clients make for every job."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypedDict, cast
from uuid import UUID

from apps.core.db import raw_sql
from apps.core.errors import NotFound
from apps.jobs import sql
from apps.jobs.models import Artifact, Attempt, Job

if TYPE_CHECKING:
    from django_stubs_ext import WithAnnotations

    class _Detail(TypedDict):
        retried_as: UUID | None
        all_attempts: list[Attempt]
        all_artifacts: list[Artifact]

    class _Output(TypedDict):
        output: Artifact | None

    JobDetail = WithAnnotations[Job, _Detail]
    JobWithOutput = WithAnnotations[Job, _Output]


def get_job_detail(job_id: UUID) -> "JobDetail":
    """Return a job with its attempts, its artifacts, and the names of the rows that it refers to."""
    row = _fetch_job(sql.JOB_DETAIL, job_id)
    job = cast("JobDetail", sql.JOB.read(row))
    for relation, columns in sql.JOB_RELATIONS.items():
        if (related := columns.read(row)).pk is not None:
            setattr(job, relation, related)
    attempts = raw_sql.fetch_all(sql.JOB_ATTEMPTS, [job_id]) if job.attempt_count else []
    artifacts = raw_sql.fetch_all(sql.JOB_ARTIFACTS, [job_id]) if job.has_ended else []
    job.retried_as = next(row)
    job.all_attempts = [_read_attempt(iter(values)) for values in attempts]
    job.all_artifacts = [sql.ARTIFACT.read(iter(values)) for values in artifacts]
    return job


def get_job_with_output(job_id: UUID) -> "JobWithOutput":
    """Return a job's state, error and warnings, with its output artifact if it has one."""
    row = _fetch_job(sql.JOB_WITH_OUTPUT, job_id)
    job, output = cast("JobWithOutput", sql.JOB_OUTCOME.read(row)), sql.ARTIFACT.read(row)
    job.output = output if output.pk else None
    return job


def _fetch_job(statement: str, job_id: UUID) -> Iterator[Any]:
    if not (rows := raw_sql.fetch_all(statement, [job_id])):
        raise NotFound("There is nothing at this address.")
    return iter(rows[0])


def _read_attempt(row: Iterator[Any]) -> Attempt:
    attempt = sql.ATTEMPT_WITHOUT_TRAFFIC.read(row)
    attempt.host, attempt.release = sql.HOST_NAME.read(row), sql.RELEASE_NAME.read(row)
    return attempt

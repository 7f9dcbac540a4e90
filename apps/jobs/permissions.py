"""Who may do what with a job. Anyone with a role sees its lifecycle."""

from typing import Any

from django.contrib.auth.models import User

from apps.jobs.models import Job
from apps.policies import permissions

CONTENT_HIDDEN_MESSAGE = "A job's content is for its submitter, its class's owner and admins."


def can_see_content(user: User, job: Job) -> bool:
    """Its input, result, artifacts, warnings and the words of its error, which may all quote the page."""
    return job.submitter_id == user.pk or permissions.can_manage(user, job.workload_class)


def can_cancel(user: User, job: Job) -> bool:
    return can_see_content(user, job) or permissions.can_operate(user)


def require_content_access(user: User, job: Job) -> None:
    permissions.require(can_see_content(user, job), CONTENT_HIDDEN_MESSAGE)


def redact_messages(job: Job, note: str = CONTENT_HIDDEN_MESSAGE) -> dict[str, Any]:
    """The job's `error` and `warnings` with their codes, and a note in place of their words."""
    return {
        "error": job.error and job.error | {"message": note},
        "warnings": [warning | {"message": note} for warning in job.warnings],
    }

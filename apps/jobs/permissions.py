"""Who may read a job's content or cancel it. Any user with a role can see a job's state and history."""

from typing import Any

from django.contrib.auth.models import User

from apps.jobs.models import Job
from apps.policies import permissions

CONTENT_HIDDEN_MESSAGE = "A job's content is for its submitter, its class's owner and admins."


def can_see_content(user: User, job: Job) -> bool:
    """Return true if the user may see the input, result, artifacts and messages, which can all quote the page."""
    return job.submitter_id == user.pk or permissions.can_manage(user, job.workload_class)


def can_cancel(user: User, job: Job) -> bool:
    return can_see_content(user, job) or permissions.can_operate(user)


def require_content_access(user: User, job: Job) -> None:
    permissions.require(can_see_content(user, job), CONTENT_HIDDEN_MESSAGE)


def redact_messages(job: Job, note: str = CONTENT_HIDDEN_MESSAGE) -> dict[str, Any]:
    """Return the job's `error` and `warnings` with each message replaced by `note`. The codes are kept."""
    return {
        "error": job.error and job.error | {"message": note},
        "warnings": [warning | {"message": note} for warning in job.warnings],
    }

"""Who may do what with a job. Anyone with a role sees its lifecycle."""

from django.contrib.auth.models import User

from apps.jobs.models import Job
from apps.policies import access


def can_see_content(user: User, job: Job) -> bool:
    """Its input, result, artifacts, warnings and the words of its error, which may all quote the page."""
    return job.submitter_id == user.pk or access.can_manage(user, job.workload_class)


def can_cancel(user: User, job: Job) -> bool:
    return can_see_content(user, job) or access.can_operate(user)


def require_content(user: User, job: Job) -> None:
    access.require(can_see_content(user, job), "A job's content is for its submitter, its class's owner and admins.")

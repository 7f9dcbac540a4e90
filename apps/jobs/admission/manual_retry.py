"""Retrying a failed or expired job on a user's request. A final state never changes, so the retry is a new job."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Now

from apps.core.errors import ConfirmationRequired, Conflict, DestinationDenied, Invalid, NotFound, Refusal, TooLarge
from apps.jobs import permissions as job_permissions
from apps.jobs.admission import services
from apps.jobs.admission.parsing import Upload
from apps.jobs.models import Job, JobInput, JobState
from apps.policies import audit, permissions
from apps.policies.models import WorkloadClass

_RETRYABLE_STATES = (JobState.FAILED, JobState.EXPIRED)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


@dataclass(frozen=True)
class RetryResult:
    original_id: UUID
    job_id: UUID | None = None
    """None after a refusal or a dry run."""
    is_new: bool = False
    refusal: Refusal | None = None


def require_permission(user: User, job: Job) -> None:
    message = "Only a job's submitter, its class's owner or an operator can run it again."
    permissions.require(job_permissions.can_cancel(user, job), message)


def get_conflict(job: Job) -> str | None:
    """Return the reason why the job cannot be retried, or None."""
    if job.trial_host_id:
        return "A trial job is Loadline's own, and its host repeats it."
    if job.state not in _RETRYABLE_STATES:
        return f"Only a job that has failed or expired runs again, and this one's state is {job.state}."
    if job.input_removed:
        return "The class's retention has removed the job's input. Submit it anew."
    return None


def get_confirmation_warning(job: Job) -> str | None:
    """Return the warning that a user must confirm before the job is retried, or None. The job must be retryable."""
    may_have_acted = job.attempt_count and not job.repeatable and job.input.acts
    if may_have_acted or job.error_code == "outcome_unknown":
        return "The job may already have acted on the site, and is not `repeatable`. Look at the site first."
    return None


@transaction.atomic
def retry(
    actor: User, job_id: UUID, *, confirmed: bool = False, dry_run: bool = False, reason: str = ""
) -> RetryResult:
    """Submit the job again as a new job. If it was already retried, return that earlier retry."""
    # The lock also keeps retention from removing the input while it is being read.
    locked = Job.objects.select_for_update(no_key=True, of=["self"]).select_related("workload_class", "submitter")
    if (job := locked.defer("result").filter(pk=job_id).first()) is None:
        raise NotFound("There is no such job.")
    require_permission(actor, job)
    if earlier := job.retries.values_list("pk", flat=True).first():
        return RetryResult(job.pk, earlier)
    if message := get_conflict(job):
        raise Conflict(message)
    if not confirmed and (message := get_confirmation_warning(job)):
        raise ConfirmationRequired(message)
    try:
        new_job = services.submit(job.submitter, _rebuild_upload(job, job.input), retry_of=job)
    except (Invalid, DestinationDenied, TooLarge) as refusal:
        if job_permissions.can_see_content(actor, job):
            raise
        # These errors quote the job's URLs and steps.
        raise type(refusal)(f"Policy now refuses the job's input. {job_permissions.CONTENT_HIDDEN_MESSAGE}") from None
    audit.log("job.retried", job.pk, actor, reason, retried_as=new_job.pk)
    if dry_run:
        transaction.set_rollback(True)
    return RetryResult(job.pk, None if dry_run else new_job.pk, is_new=True)


def _rebuild_upload(job: Job, stored: JobInput) -> Upload:
    html, assets = stored.html, stored.read_assets()
    size = len(json.dumps(stored.work, ensure_ascii=False)) + len(html or b"") + sum(map(len, assets.values()))
    rest = {"class": job.workload_class.name, "webhook": stored.webhook}
    return Upload(stored.work | stored.terms | rest, size, html, assets)


def retry_each(
    actor: User, job_ids: Iterable[UUID], *, confirmed: bool, dry_run: bool, reason: str
) -> Iterator[RetryResult]:
    audit.clean_reason(reason)
    for job_id in job_ids:
        try:
            yield retry(actor, job_id, confirmed=confirmed, dry_run=dry_run, reason=reason)
        except Refusal as refusal:
            yield RetryResult(job_id, refusal=refusal)


def parse_duration(text: str, *place: str) -> timedelta:
    number, unit = text[:-1], _UNITS.get(text[-1:])
    if not (unit and number.isdecimal() and len(number) <= 5):
        raise Invalid("Must be a whole number of up to five digits with its unit: 90s, 15m, 1h or 7d.", *place)
    return timedelta(**{unit: int(number)})


def get_retryable_jobs(
    actor: User, workload_class: WorkloadClass, code: str | None, since: timedelta | None, after: UUID | None = None
) -> QuerySet[Job]:
    """Return the class's failed and expired jobs that have no retry, oldest first. A submitter gets only their own."""
    jobs = workload_class.jobs.filter(~Exists(Job.objects.filter(retry_of=OuterRef("pk"))))
    jobs = jobs.without_trials().filter(state__in=_RETRYABLE_STATES)
    if not (permissions.can_operate(actor) or permissions.can_manage(actor, workload_class)):
        message = f"{actor} may not run jobs of {workload_class} again."
        permissions.require(permissions.can_submit(actor, workload_class), message)
        jobs = jobs.filter(submitter=actor)
    if code is not None:
        if not code.isidentifier():
            raise Invalid("Must be an error's code, such as worker_lost.", "code")
        jobs = jobs.filter(error_code=code)
    if since is not None:
        jobs = jobs.filter(finished_at__gte=Now() - since)
    if after is not None:  # the last job of the previous page
        if not (created_at := Job.objects.filter(pk=after).values_list("created_at", flat=True).first()):
            raise Invalid("There is no such job.", "after")
        jobs = jobs.filter(Q(created_at__gt=created_at) | Q(created_at=created_at, pk__gt=after))
    return jobs.order_by("created_at", "pk")

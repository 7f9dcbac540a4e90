"""Moving a job to a final state (succeeded, failed, cancelled or expired), or back to the queue for a retry."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any
from uuid import UUID

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import OuterRef, Subquery
from django.db.models.functions import Coalesce, Least, Now

from apps.core.db import raw_sql
from apps.core.errors import NoEligibleHost, ProfileNotApproved
from apps.core.events import event_log
from apps.core.failures import ErrorKind, Failure
from apps.fleet import eligibility, hosts, limits_in_force
from apps.jobs import sql
from apps.jobs.lifecycle import retries
from apps.jobs.models import JOB_LIFECYCLE, QUEUE_ORDER, Attempt, Job, JobState
from apps.jobs.permissions import can_cancel
from apps.jobs.queue import claimable
from apps.machine import sandbox
from apps.policies import permissions, profile_approvals
from apps.policies.models import Profile, Region, WorkloadClass

CANCELLED = Failure(ErrorKind.APPLICATION, "cancelled", "The job was cancelled.")
_EXPIRED = Failure(ErrorKind.CAPACITY, "expired", "The job could not start within the time that it had.")
_EXPIRY_BATCH_SIZE = 500


def _move_to_final_state(
    job: Job, state: JobState, failure: Failure | None, actor: User | None = None, **fields: Any
) -> None:
    data: dict[str, Any] = {}
    if failure:
        error = {"kind": failure.kind, "code": failure.code, "message": failure.message}
        fields |= {"error": error | {"step": failure.step, "status": failure.status}, "error_code": failure.code}
        data = {"error_kind": failure.kind, "error_code": failure.code}
    if job.state == JobState.RUNNING:
        data["attempt"] = job.attempt_count
    was_queued = job.state == JobState.QUEUED
    # Wake the hosts, because a slot, an identity or a route may be free now.
    moved = JOB_LIFECYCLE.move(job, state, fields=fields | {"finished_at": Now()}, actor=actor, wake=True, **data)
    if moved and was_queued:
        claimable.advance_identity_queue(job)


def succeed(job: Job, result: Any, warnings: list[dict[str, Any]], *, wake: bool) -> None:
    """Mark the job succeeded. The caller has just ended its lease."""
    params = {
        "job": job.pk,
        "result": raw_sql.to_db_value(Job, "result", result),
        "warnings": raw_sql.to_db_value(Job, "warnings", warnings),
    }
    data = {"attempt": job.attempt_count}
    if event_log.record_with_change(sql.MARK_SUCCEEDED, params, "job.succeeded", job.pk, data, wake=wake):
        job.state = JobState.SUCCEEDED


def fail_queued(job: Job, failure: Failure) -> None:
    _move_to_final_state(job, JobState.FAILED, failure)


def retry_or_fail(job_id: UUID, failure: Failure, *, may_have_acted: bool, **fields: Any) -> bool:
    """Queue the job for another attempt, or end it and return true. The caller has just ended its lease."""
    first_failure = Attempt.objects.filter(job=OuterRef("pk"), number=1).values("finished_at")
    job = (
        Job.objects.select_for_update(no_key=True, of=["self"])
        .select_related("workload_class")
        .annotate(now=Now(), failing_since=Coalesce(Subquery(first_failure), Now()))
        .get(pk=job_id)
    )
    workload_class = job.workload_class
    due = job.now + timedelta(seconds=retries.get_backoff_s(workload_class.retry_backoff_s, job.attempt_count))
    retry_deadline = job.failing_since + timedelta(seconds=workload_class.retry_max_age_s)
    # A trial job is never retried here: its owner needs the failure at once, and decides whether to resubmit.
    may_retry = due < retry_deadline and job.trial_host_id is None
    rules = retries.RetryRules(workload_class.attempts if may_retry else 0, workload_class.retry_on, job.repeatable)
    if failure.code == sandbox.UNAVAILABLE and _has_sandboxed_host(job):
        # The queue offers the next attempt only to browsers that have the sandbox.
        failure, rules = replace(failure, permanent=False), replace(rules, retry_on=[failure.kind])
    final = retries.get_final_failure(failure, attempt=job.attempt_count, may_have_acted=may_have_acted, rules=rules)
    if job.cancel_requested_at:
        _move_to_final_state(job, JobState.CANCELLED, CANCELLED, **fields)
    elif final:
        _move_to_final_state(job, JobState.FAILED, final, **fields)
    else:
        start_by = min(retry_deadline, due + timedelta(seconds=workload_class.queue_max_age_s))
        data: dict[str, Any] = {"attempt": job.attempt_count, "error_kind": failure.kind, "error_code": failure.code}
        JOB_LIFECYCLE.move(job, JobState.QUEUED, fields={"due_at": due, "start_by": start_by}, wake=True, **data)
    return job.has_ended


def _has_sandboxed_host(job: Job) -> bool:
    serving = hosts.get_serving(job.region_id, job.workload_class, limits_in_force.load(job.region_id))
    return any(host.sandboxed for host in serving)


def cancel(actor: User, job: Job) -> None:
    """Check the actor's permission, then cancel the job. A job that has already ended is left unchanged."""
    message = "Only a job's submitter, its class's owner or an operator can cancel it."
    permissions.require(can_cancel(actor, job), message)
    request_cancellation(job.pk, actor)


@transaction.atomic
def request_cancellation(job_id: UUID, actor: User | None = None) -> None:
    """Cancel a queued job at once, or ask a running job's worker to stop it."""
    job = Job.objects.select_for_update(no_key=True).get(pk=job_id)
    if job.state == JobState.QUEUED:
        _move_to_final_state(job, JobState.CANCELLED, CANCELLED, actor, cancel_requested_at=Now())
    elif job.state == JobState.RUNNING and not job.cancel_requested_at:
        Job.objects.filter(pk=job.pk).update(cancel_requested_at=Now())
        event_log.record("job.cancel_requested", job.pk, actor=actor, wake=True)


@transaction.atomic
def mark_for_cancellation(job_ids: Sequence[UUID]) -> None:
    """Request the cancellation of many jobs in one statement, and leave the rest to their workers and the reaper."""
    unfinished = Job.objects.filter(pk__in=job_ids, finished_at=None, cancel_requested_at=None)
    locked = unfinished.order_by(*QUEUE_ORDER).select_for_update(no_key=True)  # in the order of claims
    # No host claims a job that is past its `start_by`, and `expire_overdue` then ends it as cancelled.
    Job.objects.filter(pk__in=locked).update(cancel_requested_at=Now(), start_by=Least("start_by", Now()))


@transaction.atomic
def cancel_queued(job_ids: Sequence[UUID]) -> None:
    """Cancel those of the jobs that have not started."""
    # Lock in queue order, because a claim locks its job and then the next job of the same identity.
    queued = Job.objects.queued().filter(pk__in=job_ids).order_by(*QUEUE_ORDER)
    for job in queued.select_for_update(no_key=True):
        _move_to_final_state(job, JobState.CANCELLED, CANCELLED, cancel_requested_at=Now())


def expire_overdue() -> None:
    """End the queued jobs that are past their `start_by` time."""
    find_policy_failure = cache(_find_policy_failure)
    overdue = Job.objects.overdue().select_for_update(no_key=True, skip_locked=True)
    identity_job_ids = []
    with transaction.atomic():
        for job in overdue[:_EXPIRY_BATCH_SIZE]:
            if job.identity_id:
                identity_job_ids.append(job.pk)
            else:
                _expire(job, find_policy_failure)
    # Ending one of these also locks its identity's next job. Two sweeps that held other rows meanwhile would deadlock.
    for job_id in identity_job_ids:
        with transaction.atomic():
            for job in overdue.filter(pk=job_id):
                _expire(job, find_policy_failure)


def _expire(job: Job, find_policy_failure: Callable[[int, int, int], Failure | None]) -> None:
    if job.cancel_requested_at:  # set by `mark_for_cancellation`
        _move_to_final_state(job, JobState.CANCELLED, CANCELLED)
    elif job.attempt_count:  # not `expired`, which tells the client that the job never ran
        last = job.attempts.latest("number")
        message = f"Attempt {last.number} failed as {last.error_code}, and the next could not start in time."
        _move_to_final_state(job, JobState.FAILED, Failure(ErrorKind(last.error_kind), last.error_code, message))
    elif failure := find_policy_failure(job.workload_class_id, job.region_id, job.profile_id):
        _move_to_final_state(job, JobState.FAILED, failure)
    else:
        _move_to_final_state(job, JobState.EXPIRED, _EXPIRED)


def _find_policy_failure(class_id: int, region_id: int, profile_id: int) -> Failure | None:
    """Return the policy failure that kept such jobs from starting, or None if only capacity was lacking."""
    workload_class, region = WorkloadClass.objects.get(pk=class_id), Region.objects.get(pk=region_id)
    if not hosts.get_eligible(region, workload_class):
        message = eligibility.format_no_host_message(workload_class, region.name)
        return Failure(ErrorKind.POLICY, NoEligibleHost.code, message)
    profile = Profile.objects.get(pk=profile_id)
    if reason := profile_approvals.check_approved(profile, workload_class, region):
        return Failure(ErrorKind.POLICY, ProfileNotApproved.code, reason)
    return None

"""Submitting a job: check permissions, policy and capacity, then insert it into the queue."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import cast

from django.contrib.auth.models import User
from django.db import IntegrityError
from django.utils import timezone

from apps.core.db import raw_sql
from apps.core.db.read_cache import ReadCache
from apps.core.errors import DestinationDenied, Forbidden, IdempotencyConflict, Invalid, Overloaded, Refusal
from apps.core.job_limits import JobLimits
from apps.egress import route_rules
from apps.jobs import inputs
from apps.jobs.admission import backpressure, enqueue, policy_checks, refusal_cache, refusal_counts, sql
from apps.jobs.admission.enqueue import AdmittedJob
from apps.jobs.admission.parsing import JobRequest, Submission, Upload, parse_submission, require_origins
from apps.jobs.admission.policy_checks import RegionRoute, ResolvedRequest
from apps.jobs.models import Job, RecurringJob
from apps.jobs.queue.backlog import QueueCounts
from apps.policies import permissions
from apps.policies.models import WorkloadClass

_MAX_KEY_LENGTH = 255


def get_max_request_mb() -> int:
    """Return the largest request size that any class allows, since a body is read before its class is known."""
    changed = WorkloadClass.objects.values_list("changed_limits", flat=True)
    return max([JobLimits.request_mb, *(JobLimits(**limits).request_mb for limits in changed)])


def validate_idempotency_key(key: str) -> None:
    if len(key) > _MAX_KEY_LENGTH or not key.isprintable():
        raise Invalid(f"Must be at most {_MAX_KEY_LENGTH} printable characters.", "Idempotency-Key")


def submit(
    actor: User,
    upload: Upload,
    *,
    idempotency_key: str = "",
    retry_of: Job | None = None,
    recurring_job: RecurringJob | None = None,
) -> Job:
    """Queue a job, or raise a Refusal. If the idempotency key was used before, return the job that it queued."""
    validate_idempotency_key(idempotency_key)
    results = submit_together(actor, [(upload, idempotency_key)], retry_of=retry_of, recurring_job=recurring_job)
    if isinstance(results[0], Job):
        return results[0]
    raise cast(Refusal, results.pop())  # a variable would form a reference cycle, and keep the upload in memory


def submit_together(
    actor: User,
    uploads: Sequence[tuple[Upload, str]],
    *,
    retry_of: Job | None = None,
    recurring_job: RecurringJob | None = None,
) -> list[Job | Refusal]:
    """Queue jobs, each given with its idempotency key, and return for each what submitting them in turn would.

    They share their reads and their transaction, so the caller limits how many there are.
    """
    keys = [key for _, key in uploads]
    while True:
        earlier = _find_by_idempotency_keys(actor, keys)
        # If a job cannot be queued, a concurrent request with the same idempotency key may have committed first.
        try:
            results = _Admission(actor, earlier, retry_of, recurring_job).run(uploads)
        except IntegrityError:
            if _find_by_idempotency_keys(actor, keys).keys() <= earlier.keys():
                raise
        else:
            refused = [key for key, result in zip(keys, results, strict=True) if isinstance(result, Overloaded)]
            if not _find_by_idempotency_keys(actor, refused):
                return results


def raise_cached_refusal(upload: Upload) -> None:
    """Raise the cached overload refusal that `submit` would raise for this job, if there is one. No database access."""
    if workload_class := refusal_cache.get_refused_class(upload.class_name):
        request = parse_submission(upload, workload_class.limits).request
        require_origins(request)
        with refusal_counts.count_refusals(workload_class.name), refusal_cache.cache_refusals(workload_class, request):
            pass


def _find_by_idempotency_keys(actor: User, keys: Sequence[str]) -> dict[str, Job]:
    if not any(keys):
        return {}
    rows = raw_sql.fetch_all(sql.JOBS_BY_IDEMPOTENCY_KEY, {"submitter": actor.pk, "keys": json.dumps(keys)})
    jobs = (sql.JOB_WITHOUT_RESULT.read(iter(row)) for row in rows)
    return {job.idempotency_key: job for job in jobs}


class _Admission:
    """Checks jobs one by one against a single read of policy and capacity, and then queues those that passed."""

    def __init__(
        self, actor: User, earlier: Mapping[str, Job], retry_of: Job | None, recurring_job: RecurringJob | None
    ) -> None:
        self._actor, self._earlier, self._retry_of, self._recurring_job = actor, earlier, retry_of, recurring_job
        self._read = ReadCache()
        self._backlog = QueueCounts(self._read)
        self._admitted: list[AdmittedJob] = []

    def run(self, uploads: Sequence[tuple[Upload, str]]) -> list[Job | Refusal]:
        results: list[Job | Refusal] = []
        for upload, key in uploads:
            try:
                results.append(self._check(upload, key))
            except Refusal as refusal:
                results.append(refusal)
        refusals = enqueue.enqueue(self._admitted)
        for index, job in enumerate(results):
            if isinstance(job, Job) and job.pk in refusals:
                results[index] = refusals[job.pk]
                if not self._retry_of:
                    refusal_counts.count(job.workload_class.name, refusals[job.pk])
        return results

    def _check(self, upload: Upload, key: str) -> Job:
        """Return the job that the idempotency key has queued before, or else a new and unsaved one."""
        workload_class, routes = self._read(policy_checks.load_policy, upload.class_name)
        if not self._read(permissions.can_submit, self._actor, workload_class):
            raise Forbidden(f"{self._actor} may not submit to the class {workload_class}.", "class")
        submission = parse_submission(upload, workload_class.limits)
        if earlier := self._earlier.get(key):
            _require_same_job(earlier, submission)
            return earlier
        if not (self._retry_of or self._recurring_job):
            require_origins(submission.request)
        with (
            nullcontext() if self._retry_of else refusal_counts.count_refusals(workload_class.name),
            refusal_cache.cache_refusals(workload_class, submission.request),
        ):
            return self._admit(submission, key, workload_class, routes)

    def _admit(
        self, submission: Submission, key: str, workload_class: WorkloadClass, routes: Sequence[RegionRoute]
    ) -> Job:
        request = submission.request
        (region, route, _), profile, identity, hosts = policy_checks.resolve(
            request, workload_class, routes, self._read
        )
        if request.webhook and (reason := route_rules.get_denial_reason(route.rules(), request.webhook)):
            raise DestinationDenied(reason, "webhook")
        job = Job(
            workload_class=workload_class,
            region=region,
            profile=profile,
            identity=identity,
            submitter=self._actor,
            idempotency_key=key,
            retry_of_id=self._retry_of.pk if self._retry_of else None,
            recurring_job=self._recurring_job,
            timeout_s=request.timeout_s or workload_class.timeout_s,
            repeatable=request.repeatable,
        )
        due_in_s = max(0, (request.not_before - timezone.now()).total_seconds()) if request.not_before else 0
        max_wait_s = min(request.start_within_s or math.inf, workload_class.queue_max_age_s)
        backpressure.check_capacity(job, route, hosts, max_wait_s, due_in_s, self._read, self._backlog)
        job.request_digest = inputs.keyed_digest(submission.digest()) if key else ""
        self._admitted.append(AdmittedJob(job, enqueue.encrypt(submission), request.not_before, max_wait_s))
        self._backlog.add(job, due_in_s)
        return job


def _require_same_job(job: Job, submission: Submission) -> None:
    if not any(inputs.digest_matches(job.request_digest, digest) for digest in submission.matching_digests()):
        raise IdempotencyConflict(f"This key belongs to the job {job}, which differs from this one.", "Idempotency-Key")


def check_policy(request: JobRequest, workload_class: WorkloadClass) -> ResolvedRequest:
    """Resolve a request against its class's policy, without queueing it. Raise a Refusal if it breaks that policy."""
    _, routes = policy_checks.load_policy(workload_class.name)
    return policy_checks.resolve(request, workload_class, routes, ReadCache())


def store_inputs(jobs: Sequence[Job], submission: Submission) -> None:
    """Give each of these trial jobs, all of one class, the same input. The caller is in a transaction."""
    if not jobs:
        return
    encrypted = enqueue.encrypt(submission)
    # The jobs' foreign key would take this lock anyway, at the commit.
    raw_sql.execute(sql.LOCK_CLASS_FOR_KEY_SHARE, [jobs[0].workload_class_id])
    enqueue.insert_inputs([(job, encrypted) for job in jobs])

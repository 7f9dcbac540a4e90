"""Submitting a job: check permissions, policy and capacity, then insert it into the queue."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, NamedTuple

from django.contrib.auth.models import User
from django.db import IntegrityError, transaction
from django.utils import timezone

from apps.core.db import name_lookup, raw_sql
from apps.core.encryption import DataKey
from apps.core.errors import (
    DestinationDenied,
    Forbidden,
    IdempotencyConflict,
    Invalid,
    NoEligibleHost,
    Overloaded,
    ProfileNotApproved,
)
from apps.core.events import event_log
from apps.egress import route_rules
from apps.fleet import eligibility, hosts
from apps.fleet.hosts import EligibleHost
from apps.identities import secrets
from apps.identities.models import Identity
from apps.jobs import inputs, sql
from apps.jobs.admission import backpressure, refusal_cache, refusal_counts
from apps.jobs.admission.parsing import JobRequest, Submission, Upload, parse_submission, require_origins
from apps.jobs.models import Asset, Job, JobInput, RecurringJob
from apps.jobs.queue import claimable
from apps.jobspec.attempt import JobLimits
from apps.jobspec.image_formats import check_screenshot_sizes
from apps.jobspec.steps import Tap
from apps.jobspec.work import Work
from apps.policies import permissions, profile_approvals
from apps.policies.models import Profile, Region, Route, WorkloadClass

_MAX_KEY_LENGTH = 255
_PROFILE_HEADERS = re.compile("user-agent|accept-language|sec-ch-ua.*", re.IGNORECASE)
_SCHEDULING_FIELDS = {"region", "profile", "identity", "timeout_s", "start_within_s", "repeatable"}
_REFUSAL_CACHE_FIELDS = ("region", "identity", "start_within_s", "not_before")
_MAX_SCHEDULE_AHEAD = timedelta(days=366)


class RegionRoute(NamedTuple):
    region: Region
    route: Route
    approved_profile_ids: list[int]
    """The profiles that are approved in that region on the active release."""


def _load_policy(class_name: str) -> tuple[WorkloadClass, list[RegionRoute]]:
    records = raw_sql.fetch_all(sql.CLASS_POLICY, [class_name]) if name_lookup.is_storable(class_name) else []
    if not records:
        raise name_lookup.build_unknown_name_error(WorkloadClass.objects.all(), class_name, "class")
    rows = [iter(record) for record in records]
    routes = [RegionRoute(sql.REGION.read(row), sql.ROUTE.read(row), next(row)) for row in rows]
    workload_class = sql.CLASS_FOR_ADMISSION.read(rows[0])
    workload_class.isolation = sql.ISOLATION.read(rows[0])
    workload_class.profile = sql.PROFILE_FOR_ADMISSION.read(rows[0])
    return workload_class, [region_route for region_route in routes if region_route.route.pk]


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
    batch_index: int | None = None,
    retry_of: Job | None = None,
    recurring_job: RecurringJob | None = None,
) -> Job:
    """Queue a job, or raise a Refusal. If the idempotency key was used before, return the job that it queued."""
    workload_class, routes = _load_policy(upload.class_name)
    if not permissions.can_submit(actor, workload_class):
        raise Forbidden(f"{actor} may not submit to the class {workload_class}.", "class")
    submission = parse_submission(upload, workload_class.limits)
    validate_idempotency_key(idempotency_key)
    if idempotency_key and batch_index is not None:
        idempotency_key += f"\t{batch_index}"  # a client's own key cannot contain a tab
    digest = submission.digest() if idempotency_key else ""
    if idempotency_key and (earlier := _find_by_idempotency_key(actor, idempotency_key, submission)):
        return earlier
    if not (retry_of or recurring_job):
        require_origins(submission.request)

    cache_key = (workload_class.pk, *(getattr(submission.request, name) for name in _REFUSAL_CACHE_FIELDS))
    try:
        with nullcontext() if retry_of else refusal_counts.count_refusals(workload_class.name):
            with refusal_cache.cache_refusals(cache_key):
                job = _admit(submission.request, workload_class, routes, recurring_job)
            job.submitter, job.idempotency_key = actor, idempotency_key
            job.request_digest = digest and inputs.keyed_digest(digest)
            job.retry_of_id = retry_of.pk if retry_of else None
            _enqueue(job, submission)
    except (IntegrityError, Overloaded):
        # A concurrent request with the same idempotency key may have committed first.
        if idempotency_key and (earlier := _find_by_idempotency_key(actor, idempotency_key, submission)):
            return earlier
        raise
    return job


def _find_by_idempotency_key(actor: User, key: str, submission: Submission) -> Job | None:
    rows = raw_sql.fetch_all(sql.JOB_BY_IDEMPOTENCY_KEY, [actor.pk, key])
    job = sql.JOB_WITHOUT_RESULT.read(iter(rows[0])) if rows else None
    if job and not any(inputs.digest_matches(job.request_digest, digest) for digest in submission.matching_digests()):
        raise IdempotencyConflict(f"This key belongs to the job {job}, which differs from this one.", "Idempotency-Key")
    return job


class ResolvedRequest(NamedTuple):
    region_route: RegionRoute
    profile: Profile
    identity: Identity | None
    hosts: list[EligibleHost]


def check_policy(
    request: JobRequest, workload_class: WorkloadClass, routes: Sequence[RegionRoute] | None = None
) -> ResolvedRequest:
    """Resolve a request against its class's policy. Anything missing raises a Refusal and is never substituted."""
    if routes is None:
        _, routes = _load_policy(workload_class.name)
    if request.timeout_s and request.timeout_s > workload_class.max_timeout_s:
        raise Invalid(f"The limit for a job of this class is {workload_class.max_timeout_s:g} s.", "timeout_s")
    if request.not_before and request.not_before > timezone.now() + _MAX_SCHEDULE_AHEAD:
        raise Invalid(f"The limit is {_MAX_SCHEDULE_AHEAD.days} days from now.", "not_before")
    if mismatch := workload_class.get_function_mismatch(has_params=request.params is not None):
        raise Invalid(mismatch, "params")
    region_route = _select_route(request, workload_class, routes)
    region, profile = region_route.region, workload_class.profile
    if request.profile not in (None, profile.name):
        profile = name_lookup.get_by_name(Profile.objects.all(), str(request.profile), "profile")
    identity = _resolve_identity(request, workload_class)
    check_screenshot_sizes(request, profile.width, profile.height, profile.scale)
    require_touch(request, profile)

    for header in filter(_PROFILE_HEADERS.fullmatch, request.headers):
        message = "This header is the profile's to set. Name a profile that has it and is approved for the class."
        raise ProfileNotApproved(message, "headers", header)
    rules = region_route.route.rules()
    origins = [(("origins", index), origin) for index, origin in enumerate(request.origins)]
    for place, url in (*request.urls, *origins):
        if reason := route_rules.get_denial_reason(rules, url):
            raise DestinationDenied(reason, *place)
    if not (eligible := hosts.get_eligible(region, workload_class)):
        raise NoEligibleHost(eligibility.format_no_host_message(workload_class, region.name))
    if profile.pk not in region_route.approved_profile_ids:
        raise ProfileNotApproved(profile_approvals.format_not_approved(profile, workload_class, region), "profile")
    return ResolvedRequest(region_route, profile, identity, eligible)


def require_touch(work: Work, profile: Profile) -> None:
    """Refuse a `tap` step on a profile without a touch screen."""
    for index, step in enumerate(work.steps):
        if isinstance(step, Tap) and not profile.touch:
            message = f"`tap` needs a touch screen. Set `touch: true` on the profile {profile}, or use another profile."
            raise Invalid(message, "steps", index)


def _admit(
    request: JobRequest,
    workload_class: WorkloadClass,
    routes: Sequence[RegionRoute],
    recurring_job: RecurringJob | None,
) -> Job:
    """Check policy and capacity, and return the job unsaved."""
    region_route, profile, identity, eligible = check_policy(request, workload_class, routes)
    if request.webhook and (reason := route_rules.get_denial_reason(region_route.route.rules(), request.webhook)):
        raise DestinationDenied(reason, "webhook")
    job = Job(
        workload_class=workload_class,
        region=region_route.region,
        profile=profile,
        identity=identity,
        recurring_job=recurring_job,
        timeout_s=request.timeout_s or workload_class.timeout_s,
        repeatable=request.repeatable,
    )
    due_in_s = max(0, (request.not_before - timezone.now()).total_seconds()) if request.not_before else 0
    backpressure.check_capacity(job, region_route.route, eligible, _get_max_wait_s(request, workload_class), due_in_s)
    return job


def _get_max_wait_s(request: JobRequest, workload_class: WorkloadClass) -> float:
    return min(request.start_within_s or workload_class.queue_max_age_s, workload_class.queue_max_age_s)


def _select_route(request: JobRequest, workload_class: WorkloadClass, routes: Sequence[RegionRoute]) -> RegionRoute:
    for region_route in routes:
        if request.region in (None, region_route.region.name):
            return region_route
    regions = ", ".join(region_route.region.name for region_route in routes)
    raise Invalid(f"The class {workload_class} has no route in that region. It runs in: {regions}.", "region")


def _resolve_identity(request: JobRequest, workload_class: WorkloadClass) -> Identity | None:
    if request.identity is None:
        if request.secret_names:
            raise Invalid("The job uses a secret, so it needs the identity that has it.", "identity")
        return None
    identity = name_lookup.get_by_name(Identity.objects.all(), request.identity, "identity")
    if identity.workload_class_id != workload_class.pk:
        raise Forbidden(f"The identity {identity} does not belong to the class {workload_class}.", "identity")
    if request.secret_names:
        secrets.check_usable(identity, request)
    return identity


def _enqueue(job: Job, submission: Submission) -> None:
    request, encrypted = submission.request, _encrypt(submission)
    values = {column: getattr(job, column) for column in sql.ENQUEUE_COLUMNS} | {
        "class": job.workload_class_id,
        "not_before": request.not_before,
        "max_wait": timedelta(seconds=_get_max_wait_s(request, job.workload_class)),
        **encrypted.columns,
        "terms": raw_sql.to_db_value(JobInput, "terms", encrypted.columns["terms"]),
    }
    event_data = {"submitter": job.submitter.username, "class": job.workload_class.name}
    with transaction.atomic():
        # The class's lock makes the count of queued jobs exact, and makes `queued_at` follow the commit order.
        locked = backpressure.lock_class(job.workload_class_id)
        job.is_behind = claimable.is_behind(job.identity_id, request.not_before)
        values |= {"max_jobs": locked.queue_max_jobs, "is_behind": job.is_behind}
        # Wrap the key under the lock. A key rotation waits for that lock, so it misses no input with the old key.
        values["wrapped_key"] = encrypted.key.wrap(inputs.KEY)
        queued = event_log.record_with_change(sql.ENQUEUE, values, "job.queued", job.pk, event_data, wake=True)
        if not queued:
            raise backpressure.build_queue_full_error(locked, 1)
        _store_assets([job], encrypted)
    _, job.created_at, job.queued_at, job.due_at, job.start_by = queued
    job._state.adding = False


class _EncryptedInput(NamedTuple):
    key: DataKey
    columns: dict[str, Any]
    """The values for a JobInput, apart from its wrapped key."""
    assets: list[dict[str, Any]]


def _encrypt(submission: Submission) -> _EncryptedInput:
    request = submission.request
    plain = inputs.PlainInput(submission.work(), submission.html, request.webhook)
    terms = request.model_dump(exclude_unset=True, include=_SCHEDULING_FIELDS)
    assets = [inputs.asset_columns(plain.key, name, data) for name, data in submission.assets.items()]
    return _EncryptedInput(plain.key, plain.columns() | {"terms": terms, "acts": submission.acts}, assets)


def _store_assets(jobs: Sequence[Job], encrypted: _EncryptedInput) -> None:
    if encrypted.assets:
        Asset.objects.bulk_create(Asset(input_id=job.pk, **asset) for job in jobs for asset in encrypted.assets)


def store_inputs(jobs: Sequence[Job], submission: Submission) -> None:
    """Give each of these trial jobs, all of one class, the same input. The caller is in a transaction."""
    if not jobs:
        return
    encrypted = _encrypt(submission)
    # A key rotation waits for this lock. The jobs' foreign key would take it anyway, at the commit.
    raw_sql.execute(sql.LOCK_CLASS_FOR_KEY_SHARE, [jobs[0].workload_class_id])
    wrapped_key = encrypted.key.wrap(inputs.KEY)
    JobInput.objects.bulk_create(JobInput(job=job, wrapped_key=wrapped_key, **encrypted.columns) for job in jobs)
    _store_assets(jobs, encrypted)

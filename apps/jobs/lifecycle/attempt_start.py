"""Starting an attempt: check policy again, bind the assignment, and create the lease."""

import dataclasses
import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Max

from apps.core.auth import accounts
from apps.core.db import raw_sql
from apps.core.encryption import CannotDecrypt
from apps.core.events import event_log
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.core.fields import Undecryptable
from apps.fleet.models import Group
from apps.identities import secrets, sessions
from apps.identities.models import Identity
from apps.identities.sessions import CheckedOutSession, SessionKey
from apps.jobs.lifecycle import leases
from apps.jobs.models import Attempt, Job, JobInput, JobState, Lease
from apps.jobs.queue import claimable
from apps.jobspec.attempt import AttemptSpec, DeviceProfile, HtmlBundle, get_effective_device
from apps.jobspec.login import Login
from apps.jobspec.outcome import LOGIN_REQUIRED, JobWarning
from apps.jobspec.work import Work
from apps.policies import permissions, profile_approvals
from apps.policies.models import Profile, Release, Route

_PROFILE = raw_sql.ModelColumns(Profile, "profile")
_SUBMITTER = raw_sql.ModelColumns(User, "submitter")
_INPUT = raw_sql.ModelColumns(JobInput, "input", only=["job", "wrapped_key", "encrypted_work", "encrypted_html"])
_APPROVED = profile_approvals.profiles_sql("%(class)s", "%(region)s", "%(release)s", "%(active)s")
# In one statement, so that an edit cannot come between the approval and the read of the profile.
_PARTS = f"""
    SELECT {_PROFILE}, {_SUBMITTER}, {_INPUT}, statement_timestamp(), profile.id = ANY(ARRAY({_APPROVED})),
        EXISTS (SELECT FROM core_provideraccount WHERE user_id = submitter.id AND expires_at <= statement_timestamp())
    FROM policies_profile profile, auth_user submitter, jobs_jobinput input
    WHERE profile.id = %(profile)s AND submitter.id = %(submitter)s AND input.job_id = %(job)s
"""
_ATTEMPT = raw_sql.ModelColumns(Attempt, "attempt")
_LEASE = raw_sql.ModelColumns(Lease, "lease")
_START = f"""
    job AS (
        UPDATE jobs_job SET state = 'running', attempt_count = attempt_count + 1 WHERE id = %(job)s
        RETURNING id, attempt_count, identity_id,
                  statement_timestamp() + make_interval(secs => timeout_s + %(overtime_s)s) AS deadline
    ), attempt AS (
        INSERT INTO jobs_attempt (job_id, number, counts_for_id, host_id, group_id, release_id, route_id, assignment,
                                  boundary, timings_ms, traffic, error_kind, error_code, has_stray_files)
        SELECT id, attempt_count, %(counts_for)s, %(host)s, %(group)s, %(release)s, %(route)s, %(assignment)s,
               %(boundary)s, %(waits)s, '{{}}', '', '', false
        FROM job RETURNING *
    ), lease AS (
        INSERT INTO jobs_lease (attempt_id, job_id, identity_id, group_id, context, expires_at, deadline_at, fenced)
        SELECT attempt.id, job.id, identity_id, group_id, 'pending',
               least(statement_timestamp() + make_interval(secs => %(term_s)s), deadline), deadline, false
        FROM job, attempt RETURNING *
    ), changed AS (SELECT {_ATTEMPT}, {_LEASE} FROM attempt, lease)
"""


@dataclass(frozen=True)
class Claim:
    """Everything that a worker needs to run an attempt."""

    lease: Lease
    """Its attempt and job are loaded."""
    order: AttemptSpec
    session: CheckedOutSession | None
    warnings: list[JobWarning]
    valid_until: float
    """A time on the monotonic clock before which the lease cannot expire."""
    blocks_other_groups: bool
    """When the job ends, a job that its own group would not claim may be able to start."""


def start(job: Job, group: Group, route: Route, began_at: float, *, has_ceiling: bool) -> Claim:
    """Start an attempt of a job that the caller has locked. Raise JobFailed, writing nothing, if it may not run."""
    now = _load_and_check_parts(job, group)
    if not job.trial_host_id and not permissions.can_submit(job.submitter, job.workload_class):
        message = f"{job.submitter} may no longer submit to the class {job.workload_class}."
        raise JobFailed(Failure(ErrorKind.POLICY, "forbidden", message))
    if job.identity and job.identity.needs_login and job.workload_class.login:
        raise JobFailed(_build_login_failure(job.identity))
    try:
        session = (
            sessions.check_out(SessionKey(job.identity_id, job.profile_id, job.region_id)) if job.identity_id else None
        )
        order = _build_spec(job, route, session)
    except CannotDecrypt as error:
        raise JobFailed(Failure(ErrorKind.INFRASTRUCTURE, error.code, str(error))) from None
    lease = _insert_attempt(
        job, group, route, _build_assignment(job, route, get_effective_device(order)), _get_wait_timings(job, now)
    )
    claimable.advance_identity_queue(job)
    valid_until = began_at + leases.DURATION.total_seconds() - leases.SAFETY_MARGIN_S
    blocks_other_groups = has_ceiling or bool(job.identity_id or job.trial_host_id)
    return Claim(lease, order, session, _get_session_warnings(job, session), valid_until, blocks_other_groups)


def _insert_attempt(job: Job, group: Group, route: Route, assignment: dict[str, Any], waits: dict[str, float]) -> Lease:
    params = {
        "job": job.pk,
        "counts_for": None if job.trial_host_id else job.workload_class_id,
        "host": group.host_id,
        "group": group.pk,
        "release": group.release_id,
        "route": route.pk,
        "assignment": json.dumps(assignment),
        "boundary": job.workload_class.isolation.boundary,
        "waits": json.dumps(waits),
        "term_s": leases.DURATION.total_seconds(),
        "overtime_s": leases.CLEANUP_TIME.total_seconds(),
    }
    job.state, job.attempt_count = JobState.RUNNING, job.attempt_count + 1
    data = {"attempt": job.attempt_count, "host": group.host.name, "group": group.pk}
    row = iter(event_log.record_with_change(_START, params, "job.running", job.pk, data) or ())
    attempt, lease = _ATTEMPT.read(row), _LEASE.read(row)
    attempt.job, lease.job, lease.attempt = job, job, attempt
    return lease


def _build_login_failure(identity: Identity) -> Failure:
    message = (
        f"A login of the identity {identity} has failed, and no job tries another. Set its secret or import a session, "
        f"or run `loadline identity allow-login {identity}`."
    )
    return Failure(ErrorKind.APPLICATION, LOGIN_REQUIRED, message)


def _load_and_check_parts(job: Job, group: Group) -> datetime:
    """Load the job's profile, submitter and input, and return the database's time.

    Raise JobFailed if the profile is not approved or the submitter's access has expired.
    """
    # A candidate release earns its approvals through trials, so a trial may use the active release's approvals.
    active = Release.objects.active_for(job.workload_class_id, job.region_id) if job.reservation_id else None
    params = {
        "job": job.pk,
        "profile": job.profile_id,
        "submitter": job.submitter_id,
        "class": job.workload_class_id,
        "region": job.region_id,
        "release": group.release_id,
        "active": active.pk if active else group.release_id,
    }
    (row,) = map(iter, raw_sql.fetch_all(_PARTS, params))
    job.profile, job.submitter, job.input = _PROFILE.read(row), _SUBMITTER.read(row), _INPUT.read(row)
    now: datetime = next(row)
    if not (next(row) or job.is_proof):
        message = profile_approvals.format_not_approved(job.profile, job.workload_class, job.region)
        raise JobFailed(Failure(ErrorKind.POLICY, "profile_not_approved", message))
    if next(row) and not job.trial_host_id:
        raise JobFailed(Failure(ErrorKind.POLICY, "forbidden", accounts.expired_message(job.submitter)))
    return now


def _build_assignment(job: Job, route: Route, device: DeviceProfile) -> dict[str, Any]:
    assignment = {
        "profile": job.profile.name,
        "device": dataclasses.asdict(device),
        "region": job.region.name,
        "route": route.name,
        "identity": job.identity.name if job.identity else None,
        "storage": job.workload_class.storage if job.identity else "none",
        "owner": job.workload_class.owner.username,
    }
    if not job.attempt_count:
        return assignment
    first: dict[str, Any] = job.attempts.get(number=1).assignment
    for key, label in (("route", "route"), ("device", "profile")):
        if first[key] != assignment[key]:
            message = f"The {label} has changed since the job's first attempt, and a retry never takes another."
            raise JobFailed(Failure(ErrorKind.POLICY, "assignment_changed", message))
    return first


def _build_spec(job: Job, route: Route, session: CheckedOutSession | None) -> AttemptSpec:
    stored = job.input
    work, workload_class = Work.model_validate(stored.work), job.workload_class
    if not job.is_proof and (mismatch := workload_class.get_function_mismatch(has_params=work.params is not None)):
        raise JobFailed(Failure(ErrorKind.POLICY, "function_changed", mismatch))
    if session and isinstance(workload_class.login, Undecryptable):
        raise workload_class.login.error
    bundle = None if (html := stored.html) is None else HtmlBundle(html, stored.read_assets())
    return AttemptSpec(
        work=work,
        route=route.rules(),
        timeout_s=job.timeout_s,
        bundle=bundle,
        device=job.profile.device(),
        limits=job.workload_class.limits,
        session=session.storage if session else None,
        secrets=secrets.get_values(job.identity_id) if job.identity_id else {},
        login=Login.model_validate(workload_class.login) if session and workload_class.login else None,
        is_session_in_doubt=session is not None and (session.is_new or session.is_uncertain),
        function="" if job.is_proof else workload_class.function,
    )


def _get_wait_timings(job: Job, now: datetime) -> dict[str, float]:
    waits = {"queued": now - job.due_at}
    if job.identity_id:
        freed = Lease.objects.filter(identity=job.identity_id).aggregate(at=Max("ended_at"))["at"]
        waits["identity_wait"] = (freed or job.due_at) - job.due_at
    return {phase: round(max(0, wait.total_seconds()) * 1000, 1) for phase, wait in waits.items()}


def _get_session_warnings(job: Job, session: CheckedOutSession | None) -> list[JobWarning]:
    if job.workload_class.login:  # the job can log in, so the session's state does not matter
        return []
    if session and session.is_uncertain:
        message = "An earlier job could not save this identity's session, so the site may know a newer one."
        return [JobWarning("session_uncertain", message)]
    if session and session.is_new and job.identity and job.identity.sessions.exists():
        message = f"The identity had no session as {job.profile} in {job.region}, so this job began a new one."
        return [JobWarning("new_session", message)]
    return []

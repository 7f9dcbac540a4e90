"""Starting an attempt: check policy again, bind the assignment, and create the lease."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Max

from apps.core.auth import accounts
from apps.core.db import raw_sql
from apps.core.encryption import CannotDecrypt
from apps.core.events import event_log
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.core.fields import Undecryptable
from apps.fleet.models import Group
from apps.identities import certificates, secrets, sessions
from apps.identities.models import Identity
from apps.identities.sessions import CheckedOutSession, SessionKey
from apps.jobs import sql
from apps.jobs.lifecycle import leases
from apps.jobs.models import Job, JobState, Lease
from apps.jobs.queue import claimable
from apps.jobspec.assets import select_uploads
from apps.jobspec.attempt import AttemptSpec, ContextReuse, DeviceProfile, HtmlBundle, ReuseLimits, get_effective_device
from apps.jobspec.login import Login
from apps.jobspec.outcome import LOGIN_REQUIRED, JobWarning
from apps.jobspec.work import Work
from apps.policies import permissions, profile_approvals
from apps.policies.models import Release, Route


@dataclass(frozen=True)
class Claim:
    """Everything that a worker needs to run an attempt."""

    lease: Lease
    """Its attempt and job are loaded."""
    spec: AttemptSpec
    session: CheckedOutSession | None
    warnings: list[JobWarning]
    valid_until: float
    """A time on the monotonic clock before which the lease cannot expire."""
    blocks_other_groups: bool
    """When the job ends, a job that its own group would not claim may be able to start."""


def start(job: Job, group: Group, route: Route, began_at: float, *, has_ceiling: bool) -> Claim:
    """Start an attempt of a job that the caller has locked. Raise JobFailed, writing nothing, if it may not run."""
    now = _load_and_check_related(job, group)
    if not job.trial_host_id and not permissions.can_submit(job.submitter, job.workload_class):
        message = f"{job.submitter} may no longer submit to the class {job.workload_class}."
        raise JobFailed(Failure(ErrorKind.POLICY, "forbidden", message))
    if job.identity and job.identity.needs_login and job.workload_class.login:
        raise JobFailed(_build_login_failure(job.identity))
    try:
        session_key = SessionKey(job.identity_id, job.profile_id, job.region_id) if job.identity_id else None
        session = sessions.check_out(session_key) if session_key else None
        spec = _build_spec(job, route, session)
    except CannotDecrypt as error:
        raise JobFailed(Failure(ErrorKind.INFRASTRUCTURE, error.code, str(error))) from None
    assignment = _build_assignment(job, route, get_effective_device(spec))
    lease = _insert_attempt(job, group, route, assignment, _get_wait_timings(job, now))
    claimable.advance_identity_queue(job)
    valid_until = began_at + leases.DURATION.total_seconds() - leases.SAFETY_MARGIN_S
    blocks_other_groups = has_ceiling or bool(job.identity_id or job.trial_host_id)
    return Claim(lease, spec, session, _get_session_warnings(job, session), valid_until, blocks_other_groups)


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
        "lease_s": leases.DURATION.total_seconds(),
        "cleanup_s": leases.CLEANUP_TIME.total_seconds(),
    }
    job.state, job.attempt_count = JobState.RUNNING, job.attempt_count + 1
    data = {"attempt": job.attempt_count, "host": group.host.name, "group": group.pk}
    row = iter(event_log.record_with_change(sql.START_ATTEMPT, params, "job.running", job.pk, data) or ())
    attempt, lease = sql.ATTEMPT.read(row), sql.LEASE.read(row)
    attempt.job, lease.job, lease.attempt = job, job, attempt
    return lease


def _build_login_failure(identity: Identity) -> Failure:
    message = (
        f"A login of the identity {identity} has failed, and no job tries another. Set its secret or import a session, "
        f"or run `loadline identity allow-login {identity}`."
    )
    return Failure(ErrorKind.APPLICATION, LOGIN_REQUIRED, message)


def _load_and_check_related(job: Job, group: Group) -> datetime:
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
    (row,) = map(iter, raw_sql.fetch_all(sql.START_CHECKS, params))
    job.profile, job.submitter, job.input = sql.PROFILE.read(row), sql.SUBMITTER.read(row), sql.INPUT.read(row)
    now: datetime = next(row)
    is_approved, has_access_expired = row
    if not (is_approved or job.is_startup_check):
        message = profile_approvals.format_not_approved(job.profile, job.workload_class, job.region)
        raise JobFailed(Failure(ErrorKind.POLICY, "profile_not_approved", message))
    if has_access_expired and not job.trial_host_id:
        raise JobFailed(Failure(ErrorKind.POLICY, "forbidden", accounts.expired_message(job.submitter)))
    return now


def _build_assignment(job: Job, route: Route, device: DeviceProfile) -> dict[str, Any]:
    """Return the assignment. A retry reuses the first attempt's, and fails if its route or profile has changed."""
    assignment = {
        "profile": job.profile.name,
        "device": device.to_json(),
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
    work, workload_class = Work.model_validate(job.input.work), job.workload_class
    if not job.is_startup_check and (
        mismatch := workload_class.get_function_mismatch(has_params=work.params is not None)
    ):
        raise JobFailed(Failure(ErrorKind.POLICY, "function_changed", mismatch))
    if session and isinstance(workload_class.login, Undecryptable):
        raise workload_class.login.error
    html = job.input.html
    assets = job.input.read_assets() if html or work.uploads else {}
    return AttemptSpec(
        work=work,
        route=route.rules(),
        timeout_s=job.timeout_s,
        bundle=HtmlBundle(html, assets) if html else None,
        uploads=select_uploads(work, assets),
        device=job.profile.device(),
        limits=workload_class.limits,
        session=session.storage if session else None,
        secrets=secrets.get_values(job.identity_id) if job.identity_id else {},
        client_certificates=certificates.get_client_certificates(job.identity_id) if job.identity_id else (),
        login=Login.model_validate(workload_class.login) if session and workload_class.login else None,
        is_session_in_doubt=session is not None and (session.is_new or session.is_uncertain),
        function="" if job.is_startup_check else workload_class.function,
        reuse=_get_reuse(job, route),
    )


def _get_reuse(job: Job, route: Route) -> ContextReuse | None:
    limits = ReuseLimits(**job.trial_reuse) if job.trial_reuse else job.workload_class.isolation.reuse_limits
    if limits is None or job.is_startup_check:
        return None
    owner = job.workload_class_id, job.submitter_id, job.region_id, route.pk, job.profile_id, job.identity_id
    return ContextReuse(owner, limits)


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

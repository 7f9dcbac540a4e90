"""Finishing an attempt: storing the outcome that its worker reports, or fencing the lease of a worker that is gone."""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from apps.core.db import raw_sql
from apps.core.events import event_log
from apps.core.failures import ErrorKind, Failure
from apps.core.local_lease import LEASE_LAPSED
from apps.fleet.models import GROUP_LIFECYCLE, Group, GroupState
from apps.identities import sessions
from apps.identities.sessions import SessionKey
from apps.jobs import sql
from apps.jobs.admission.parsing import can_act
from apps.jobs.lifecycle import leases, transitions
from apps.jobs.lifecycle.attempt_start import Claim
from apps.jobs.models import Artifact, ContextState, Lease
from apps.jobspec.outcome import AttemptOutcome
from apps.policies.models import Storage

_ARTIFACT_FIELDS = ("name", "purpose", "content_type", "bytes", "key")


@transaction.atomic
def finish(claim: Claim, outcome: AttemptOutcome, files: Sequence[Artifact]) -> bool:
    """Store the attempt's outcome. If the lease was lost, write nothing and return false."""
    lease, failure = claim.lease, outcome.failure
    if not (ended := leases.end(lease, context_closed=outcome.closed)):
        return False
    if claim.session and lease.attempt.assignment["storage"] == Storage.SAVE:
        if outcome.session is not None:
            sessions.check_in(claim.session, outcome.session, uncertain=outcome.session_uncertain)
        elif outcome.session_uncertain:
            sessions.mark_uncertain(claim.session.key)
    if lease.job.identity and claim.spec.login:
        verdict = {"is_accepted": outcome.logged_in, "is_refused": outcome.login_failed}
        sessions.record_login_result(lease.job.identity, lease.job_id, lease.attempt.started_at, **verdict)
    if lease.job.identity and failure and failure.code == "timeout" and not lease.job.trial_host_id:
        sessions.record_overrun(lease.job.identity, lease.job_id)

    warnings = [dataclasses.asdict(notice) for notice in [*claim.warnings, *outcome.warnings]]
    if failure is None:
        transitions.succeed(lease.job, outcome.result, warnings, wake=claim.blocks_other_groups)
    elif not transitions.retry_or_fail(
        lease.job_id, failure, may_have_acted=_may_have_acted(claim, outcome), result=outcome.result, warnings=warnings
    ):
        files = []  # the job will be retried, and only its last attempt keeps its files
    _close_attempt(lease, ended.at, failure, outcome, files)
    # A group that is still serving claims its next job itself, and wakes another group if the slot goes there.
    if not ended.is_group_serving:
        event_log.notify_hosts("slot.freed", lease.attempt.host_id)
    return True


def _may_have_acted(claim: Claim, outcome: AttemptOutcome) -> bool:
    bundle = claim.spec.bundle
    return outcome.acted or (bundle is not None and outcome.traffic.connected > 0 and can_act(bundle))


def _close_attempt(
    lease: Lease, ended_at: datetime, failure: Failure | None, outcome: AttemptOutcome | None, files: Sequence[Artifact]
) -> None:
    timings = lease.attempt.timings_ms | (outcome.timings_ms if outcome else {})
    if lease.identity_id:
        timings["identity_hold"] = (ended_at - lease.attempt.started_at).total_seconds() * 1000
    params: dict[str, Any] = {
        "job": lease.job_id,
        "attempt": lease.attempt_id,
        "files": json.dumps([{name: getattr(file, name) for name in _ARTIFACT_FIELDS} for file in files]),
        "has_stray_files": outcome is None or bool(outcome.captures and not files),
        "timings": json.dumps({phase: round(ms, 1) for phase, ms in timings.items()}),
        "traffic": json.dumps(dataclasses.asdict(outcome.traffic) if outcome else {}),
        "error_kind": str(failure.kind) if failure else "",
        "error_code": failure.code if failure else "",
        "warm": outcome is not None and outcome.is_warm,
    }
    raw_sql.execute(sql.CLOSE_ATTEMPT, params)


@transaction.atomic
def _fence(lease_id: int, candidates: QuerySet[Lease], failure: Failure) -> None:
    """End the lease of an unreachable worker, which frees the job and its identity. The slot stays taken."""
    # Filter again in the UPDATE, because the worker may have renewed or finished since the lease was listed.
    if not candidates.filter(pk=lease_id).update(ended_at=Now(), fenced=True):
        return
    lease = Lease.objects.select_related("attempt", "job__input", "identity").get(pk=lease_id)
    job, attempt, identity = lease.job, lease.attempt, lease.identity
    event_log.record("lease.fenced", lease.pk, job=job.pk, group=lease.group_id, error_code=failure.code)
    assert lease.ended_at
    _close_attempt(lease, lease.ended_at, failure, None, [])
    if identity:
        sessions.record_login_result(identity, job.pk, attempt.started_at, is_accepted=False, is_refused=False)
        if not job.trial_host_id:
            sessions.record_overrun(identity, job.pk)
        if attempt.assignment["storage"] == Storage.SAVE:
            sessions.mark_uncertain(SessionKey(identity.pk, job.profile_id, job.region_id))
    transitions.retry_or_fail(job.pk, failure, may_have_acted=job.input.acts)


def fence_expired_leases() -> None:
    for lease_id in leases.expired().values_list("pk", flat=True):
        _fence(lease_id, leases.expired(), LEASE_LAPSED)


def release_slots(group: Group, open_contexts: Collection[int]) -> None:
    """Release the slots of the group's ended leases, except those whose contexts may still be open."""
    ended = leases.holding_slots().filter(group=group, ended_at__isnull=False)
    for lease_id, job_id in ended.values_list("pk", "job"):
        if lease_id in open_contexts:
            continue
        with transaction.atomic():
            if leases.holding_slots().filter(pk=lease_id).update(released_at=Now(), context=ContextState.CLOSED):
                event_log.record("lease.released", lease_id, wake=True, job=job_id, group=group.pk)


def close_group(
    group: Group, reason: str | None = None, detail: str = "", failures_by_lease: Mapping[int, Failure] | None = None
) -> None:
    """Close a group whose browser is known to be dead, and fence its leases.

    `failures_by_lease` gives the failure of each job that caused the browser's death. The others fail as `worker_lost`.
    """
    lost = Failure(ErrorKind.INFRASTRUCTURE, "worker_lost", "The worker that ran the job was lost.")
    held = Lease.objects.filter(group=group, ended_at=None)
    for lease_id in held.values_list("pk", flat=True):
        _fence(lease_id, held, (failures_by_lease or {}).get(lease_id, lost))
    release_slots(group, ())
    reason_field: dict[str, Any] = {"reason": reason} if reason else {}
    fields = {"closed_at": Now(), "detail": detail, **reason_field}
    GROUP_LIFECYCLE.move(group, GroupState.CLOSED, fields=fields, wake=True, **reason_field)

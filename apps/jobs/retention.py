"""Deleting a job's artifacts, input and diagnostics, and finally the job itself, as its class's retention expires."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from uuid import UUID

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Now

from apps.core.db import advisory_locks, raw_sql
from apps.core.events import event_log
from apps.core.models import Event, EventReader, Unread
from apps.core.storage import backup_lock, deletion_queue
from apps.fleet.models import Group, GroupState, Reservation, ReservationState
from apps.jobs import permissions, sql
from apps.jobs.models import Artifact, ArtifactPurpose, Asset, Attempt, Job, JobInput, Lease
from apps.policies.models import WorkloadClass

BATCH_SIZE = 200
REMOVED_MESSAGE = "The class's retention has removed the details."
TRIAL_RETENTION = timedelta(days=7)
MAX_SWEEPERS = 4
"""Every host runs the sweep. After a retention is shortened, all of them at once would slow the queue down."""
_ROUTINE_EVENT_KINDS = (
    *("identity.logged_in", "identity.overrun", "identity.session_uncertain"),
    *("recurring_job.fired", "recurring_job.skipped", "recurring_job.refused"),
    *("class.retention_applied", "delivery.given_up"),
)
"""Events that accumulate with jobs but have another subject, so deleting a job does not delete them."""


def _delete_files(artifacts: QuerySet[Artifact]) -> list[str]:
    """Delete the rows, and queue their files for deletion. Return the files' keys."""
    keys = list(artifacts.order_by().values_list("key", flat=True))
    deletion_queue.enqueue(keys)
    artifacts.delete()
    return keys


def _remove_artifacts(job_ids: Sequence[UUID]) -> None:
    _delete_files(Artifact.objects.filter(job__in=job_ids).exclude(purpose=ArtifactPurpose.DIAGNOSTIC))
    Job.objects.filter(pk__in=job_ids).update(result=None)


def _remove_input(job_ids: Sequence[UUID]) -> None:
    Asset.objects.filter(input__in=job_ids).delete()
    JobInput.objects.filter(job__in=job_ids).only("pk").delete()


def _remove_diagnostics(job_ids: Sequence[UUID]) -> None:
    """Delete the failure screenshot and the messages, which may quote a page. Error codes are kept."""
    _delete_files(Artifact.objects.filter(job__in=job_ids, purpose=ArtifactPurpose.DIAGNOSTIC))
    for job in Job.objects.filter(pk__in=job_ids).exclude(error=None, warnings=[]).only("error", "warnings"):
        Job.objects.filter(pk=job.pk).update(**permissions.redact_messages(job, REMOVED_MESSAGE))


def _remove_jobs(job_ids: Sequence[UUID]) -> None:
    """Delete the jobs with their attempts, leases, files and events, and any group that ran only one of them."""
    _delete_files(Artifact.objects.filter(job__in=job_ids))
    lease_ids = list(Lease.objects.filter(job__in=job_ids).values_list("pk", flat=True))
    used = Q(group__pool="", group__state=GroupState.CLOSED, group__reason="used", group__alerts=None)
    group_ids = list(Attempt.objects.filter(used, job__in=job_ids).order_by().values_list("group", flat=True))
    Job.objects.filter(pk__in=job_ids).only("pk").delete()
    Group.objects.filter(pk__in=group_ids).delete()
    for family, ids in (("job", job_ids), ("lease", lease_ids), ("group", group_ids)):
        Event.objects.filter(subject__in=map(str, ids), kind__startswith=f"{family}.").delete()


def discard_trials(reservation: Reservation | None = None) -> bool:
    """Delete the files and inputs of one reservation's trial jobs, or of any ended one. Return true if more remain."""
    jobs = reservation.jobs.all() if reservation else Job.objects.filter(reservation__state=ReservationState.ENDED)
    due = jobs.filter(finished_at__isnull=False, input_removed=False)
    locked = due.select_for_update(no_key=True, skip_locked=True, of=["self"])
    with transaction.atomic():
        if not (job_ids := list(locked.values_list("pk", flat=True)[:BATCH_SIZE])):
            return False
        keys = _delete_files(Artifact.objects.filter(job__in=job_ids))
        _remove_input(job_ids)
        Job.objects.filter(pk__in=job_ids).update(result=None, artifacts_removed=True, input_removed=True)
    while deletion_queue.delete_due(keys):
        pass
    return len(job_ids) == BATCH_SIZE


def sweep() -> bool:
    """Delete one batch of each expired part for each class. Return true if more remain."""
    more, classes = False, list(WorkloadClass.objects.defer("representative"))
    for workload_class in classes:
        more |= _sweep_jobs(workload_class)
        more |= _sweep_part(workload_class, "artifacts", workload_class.retain_artifacts_days, _remove_artifacts)
        more |= _sweep_part(workload_class, "input", workload_class.retain_inputs_days, _remove_input)
        more |= _sweep_part(workload_class, "diagnostics", workload_class.retain_diagnostics_days, _remove_diagnostics)
    more |= _sweep_trials()
    more |= deletion_queue.delete_due()
    return _sweep_routine_events(max(map(_get_job_retention, classes), default=TRIAL_RETENTION)) or more


def _get_job_retention(workload_class: WorkloadClass) -> timedelta:
    """Return how long a job is kept, which is at least as long as any of its parts."""
    parts = ("jobs", "artifacts", "inputs", "diagnostics")
    return timedelta(days=max(getattr(workload_class, f"retain_{part}_days") for part in parts))


def _lock_batch(due: QuerySet[Job]) -> list[UUID]:
    """Lock a batch of the jobs and return their ids, or none during a backup or if enough hosts are sweeping."""
    job_ids = due.select_for_update(no_key=True, skip_locked=True, of=["self"]).values_list("pk", flat=True)
    is_sweeper = any(advisory_locks.try_acquire(f"retention {number}") for number in range(MAX_SWEEPERS))
    return list(job_ids[:BATCH_SIZE]) if is_sweeper and backup_lock.may_delete_files() else []


def _exclude_pending_webhooks(jobs: QuerySet[Job]) -> QuerySet[Job]:
    """Exclude jobs whose webhook delivery may not have been queued yet, since the webhook's URL is in their input."""
    pending = Unread.objects.filter(reader=EventReader.NOTIFICATIONS).order_by("event_id")
    since = pending.values_list("event__at", flat=True).first()
    return jobs.filter(finished_at__lt=since - timedelta(minutes=1)) if since else jobs


def _exclude_unreleased(jobs: QuerySet[Job]) -> QuerySet[Job]:
    """Exclude jobs that still hold a slot or may have stray files."""
    unreleased = Attempt.objects.filter(Q(has_stray_files=True) | Q(lease__released_at=None), job=OuterRef("pk"))
    return jobs.exclude(Exists(unreleased))


@transaction.atomic
def _sweep_part(
    workload_class: WorkloadClass, part: str, days: float, remove: Callable[[Sequence[UUID]], None]
) -> bool:
    flag = f"{part}_removed"
    due = workload_class.jobs.filter(finished_at__lt=Now() - timedelta(days=days), **{flag: False})
    if job_ids := _lock_batch((_exclude_pending_webhooks(due) if part == "input" else due).order_by("finished_at")):
        remove(job_ids)
        Job.objects.filter(pk__in=job_ids).update(**{flag: True})
        event_log.record("class.retention_applied", workload_class.name, part=part, jobs=len(job_ids))
    return len(job_ids) == BATCH_SIZE


@transaction.atomic
def _sweep_jobs(workload_class: WorkloadClass) -> bool:
    before = Now() - _get_job_retention(workload_class)
    due = workload_class.jobs.filter(created_at__lt=before, finished_at__lt=before)
    if job_ids := _lock_batch(_exclude_unreleased(_exclude_pending_webhooks(due)).order_by("created_at")):
        _remove_jobs(job_ids)
        event_log.record("class.retention_applied", workload_class.name, part="jobs", jobs=len(job_ids))
    return len(job_ids) == BATCH_SIZE


@transaction.atomic
def _sweep_trials() -> bool:
    due = Job.objects.filter(trial_host__isnull=False, finished_at__lt=Now() - TRIAL_RETENTION)
    if job_ids := _lock_batch(_exclude_unreleased(due).order_by("finished_at")):
        _remove_jobs(job_ids)
    return len(job_ids) == BATCH_SIZE


def _sweep_routine_events(retention: timedelta) -> bool:
    params = [list(_ROUTINE_EVENT_KINDS), BATCH_SIZE, retention.total_seconds()]
    return raw_sql.execute(sql.DELETE_OLD_EVENTS, params) >= BATCH_SIZE

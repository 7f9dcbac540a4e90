"""Clean up after a restore: end the work that belongs to the original system, which may still be running."""

import itertools
from dataclasses import dataclass, field

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Max, QuerySet
from django.db.models.functions import Now
from django_q.models import OrmQ

from apps.capacity.measurement import services as measurement_services
from apps.core.errors import Refusal
from apps.core.events import event_log
from apps.core.failures import ErrorKind, Failure
from apps.core.models import Event, EventReader, Keyring, Unread
from apps.fleet import hosts
from apps.fleet.models import Group, GroupState, Host
from apps.jobs import recurring, retention
from apps.jobs.admission import parsing as job_parsing
from apps.jobs.lifecycle import attempt_finish, transitions
from apps.jobs.models import Job, JobState, RecurringJob
from apps.jobs.trials import reservations
from apps.notifications.models import Reason, Subscription
from apps.notifications.queue import backlog, dispatch
from apps.policies import audit
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.models import OPEN_STATES, Comparison

_BATCH_SIZE = 200
_REASON = "restored"
_MAY_HAVE_RUN = Failure(
    ErrorKind.INFRASTRUCTURE,
    "outcome_unknown",
    "The job was queued when the backup was made, so it may have run since, and it is not `repeatable`.",
)
_LEFT_TO_ORIGINAL = Failure(
    ErrorKind.INFRASTRUCTURE, _REASON, "The job was left to the system that this one is a copy of."
)


@dataclass
class CleanupResult:
    running_jobs: int = 0
    """When the backup was made."""
    queued_jobs: int = 0
    """After the cleanup."""
    outcome_unknown_jobs: int = 0
    ended_jobs: int = 0
    skipped_recurring_jobs: list[str] = field(default_factory=list)
    disabled_recurring_jobs: list[str] = field(default_factory=list)
    disabled_subscriptions: list[str] = field(default_factory=list)
    given_up_deliveries: int = 0


def clean_up(actor: User, *, takes_over: bool) -> CleanupResult:
    last_event = Event.objects.aggregate(last=Max("pk", default=0))["last"]
    queued = Job.objects.queued()
    unknown = Job.objects.filter(error_code=_MAY_HAVE_RUN.code)
    result = CleanupResult(running_jobs=Job.objects.without_trials().filter(state=JobState.RUNNING).count())
    unknown_before = unknown.count()
    _stop_old_fleet()
    for job_id in queued.exclude(trial_host=None).values_list("pk", flat=True):
        transitions.request_cancellation(job_id)
    while retention.discard_trials():
        pass
    # In a copy, create the pending deliveries before they are given up, so that they can be resent later.
    while not takes_over and dispatch.dispatch_events():
        pass
    _fail_queued_jobs(queued.filter(repeatable=False, input__acts=True, due_at__lte=Now()), _MAY_HAVE_RUN)
    if takes_over:
        result.skipped_recurring_jobs = _skip_missed_recurring_jobs(actor)
    else:
        # Pausing is not enough: a paused job expires, and its webhook would then contradict the original system's.
        result.ended_jobs = _fail_queued_jobs(queued, _LEFT_TO_ORIGINAL)
        _disable_recurring_jobs_and_notifications(actor, result)
    # These failures say nothing about the fleet's health, and would open an incident.
    Unread.objects.filter(reader=EventReader.SIGNALS, event_id__gt=last_event).delete()
    result.queued_jobs, result.outcome_unknown_jobs = queued.count(), unknown.count() - unknown_before
    return result


def _fail_queued_jobs(jobs: QuerySet[Job], failure: Failure) -> int:
    """Fail the jobs in batches. Each one updates the queue's tally, whose dead rows pile up until the commit."""
    count, remaining_ids = 0, jobs.values_list("pk", flat=True).iterator()
    while job_ids := list(itertools.islice(remaining_ids, _BATCH_SIZE)):
        with transaction.atomic():
            for job in Job.objects.filter(pk__in=job_ids):
                transitions.fail_queued(job, failure)
        count += len(job_ids)
    return count


@transaction.atomic
def _skip_missed_recurring_jobs(actor: User) -> list[str]:
    """Skip overdue recurring jobs that must not run twice, since the original system may have fired them."""
    due = RecurringJob.objects.filter(next_at__lte=Now()).select_related("workload_class").order_by("name")
    skipped = list(filter(_must_not_repeat, due))
    for schedule in skipped:
        event_log.record("recurring_job.skipped", schedule.name, actor=actor, due_at=schedule.next_at, code=_REASON)
        RecurringJob.objects.filter(pk=schedule.pk).update(next_at=recurring.get_next_time(schedule))
    return [schedule.name for schedule in skipped]


def _must_not_repeat(schedule: RecurringJob) -> bool:
    try:
        submission = job_parsing.parse_submission(job_parsing.Upload(schedule.job), schedule.workload_class.limits)
    except Refusal:  # admission will refuse it too
        return False
    return submission.acts and not submission.request.repeatable


@transaction.atomic
def _stop_old_fleet() -> None:
    # Clear closed groups too. An agent kills these processes and deletes these folders, which on the same machine
    # belong to the original system.
    Group.objects.update(processes=[], folder="")
    Host.objects.update(processes=[])
    for group in Group.objects.exclude(state=GroupState.CLOSED).iterator():
        attempt_finish.close_group(group, _REASON)
    for host in Host.objects.all():
        reservations.end_on_host(host, _REASON)
        hosts.mark_stopped(host)
    measurement_services.end_abandoned_measurements()
    for comparison in Comparison.objects.filter(state__in=OPEN_STATES):
        comparison_services.abort(comparison, "It was cut off: the system was restored from a backup.")
    OrmQ.objects.all().delete()
    Keyring.objects.all().delete()


@transaction.atomic
def _disable_recurring_jobs_and_notifications(actor: User, result: CleanupResult) -> None:
    result.disabled_recurring_jobs = sorted(RecurringJob.objects.filter(enabled=True).values_list("name", flat=True))
    result.disabled_subscriptions = sorted(Subscription.objects.filter(enabled=True).values_list("name", flat=True))
    RecurringJob.objects.update(enabled=False, next_at=None)
    Subscription.objects.filter(enabled=True).update(enabled=False, disabled_by_restore=True)
    changes = {"enabled": {"from": True, "to": False}}
    for name in result.disabled_recurring_jobs:
        audit.log("recurring_job.changed", name, actor, _REASON, changes=changes)
    for name in result.disabled_subscriptions:
        audit.log("subscription.changed", name, actor, _REASON, changes=changes)
    result.given_up_deliveries = backlog.get_waiting().count()
    backlog.give_up(backlog.get_waiting(), Reason.RESTORED)
    Unread.objects.filter(reader=EventReader.NOTIFICATIONS).delete()

"""Submitting recurring jobs when they are due. Every host tries, and exactly one fires each occurrence."""

import json
from collections import Counter
from datetime import datetime
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models.functions import Now

from apps.core.auth import accounts
from apps.core.db import advisory_locks, clock
from apps.core.errors import Refusal
from apps.core.events import event_log
from apps.jobs import cron
from apps.jobs.admission import services as admission
from apps.jobs.admission.parsing import Upload
from apps.jobs.models import RecurringJob
from apps.policies import permissions

QUEUED, SKIPPED, REFUSED = "queued", "skipped", "refused"
FiringOutcome = dict[str, Any]


def get_next_time(recurring: RecurringJob) -> datetime | None:
    """Return the next time after now, so that all the times missed while no host was running fire only once."""
    return cron.get_next_time(recurring.cron, recurring.timezone, clock.now()) if recurring.enabled else None


def get_submitter(recurring: RecurringJob) -> User:
    return recurring.run_as or recurring.workload_class.owner


def fire_due() -> bool:
    """Fire the recurring job that has been due longest. Return false if none is due."""
    due = RecurringJob.objects.filter(next_at__lte=Now()).order_by("next_at")
    if not due.exists():
        return False
    with transaction.atomic():
        # Saving policy writes whole rows, and locks the class before the recurring job, while this does the reverse.
        advisory_locks.acquire("policy")
        if recurring := due.select_for_update(no_key=True).first():
            _fire(recurring)
    return recurring is not None


def _fire(recurring: RecurringJob) -> None:
    unfinished = dict(recurring.jobs.filter(finished_at=None).values_list("identity__name", "pk"))
    if accounts.has_expired(user := get_submitter(recurring)):
        message = f"{accounts.expired_message(user)} Or an admin can set `run_as` to a service account."
        outcomes = [_record_refusal(recurring, None, "access_expired", message)]
    elif not recurring.each_identity:
        outcomes = [_submit(recurring, recurring.job.get("identity"), next(iter(unfinished.values()), None))]
    elif names := list(recurring.workload_class.identities.order_by("name").values_list("name", flat=True)):
        # The identities that were refused last time go first, or a full queue would always refuse the same ones.
        priorities = {
            last["identity"]: (last["outcome"] != REFUSED, index) for index, last in enumerate(recurring.last_outcomes)
        }
        names.sort(key=lambda name: priorities.get(name, (False, -1)))
        outcomes = [_submit(recurring, name, unfinished.get(name)) for name in names]
    else:
        message = "It runs once for each identity, and there is none."
        outcomes = [_record_refusal(recurring, None, "no_identities", message)]
    counts: dict[str, Any] = Counter(outcome["outcome"] for outcome in outcomes)
    event_log.record("recurring_job.fired", recurring.name, due_at=recurring.next_at, **counts)
    stored = RecurringJob.objects.filter(pk=recurring.pk)
    stored.update(next_at=get_next_time(recurring), last_at=Now(), last_outcomes=outcomes)


def _submit(recurring: RecurringJob, identity: str | None, unfinished: object) -> FiringOutcome:
    if unfinished:
        event_log.record("recurring_job.skipped", recurring.name, identity=identity, open_job=unfinished)
        return {"identity": identity, "outcome": SKIPPED, "job": str(unfinished), "code": None, "message": None}
    fields = recurring.job | {"class": recurring.workload_class.name, "identity": identity}
    upload = Upload(fields, len(json.dumps(recurring.job)))
    try:
        job = admission.submit(get_submitter(recurring), upload, recurring_job=recurring)
    except Refusal as refusal:
        return _record_refusal(recurring, identity, refusal.code, str(refusal))
    return {"identity": identity, "outcome": QUEUED, "job": str(job.pk), "code": None, "message": None}


def _record_refusal(recurring: RecurringJob, identity: str | None, code: str, message: str) -> FiringOutcome:
    # The message may quote the job, so the log gets only the code.
    event_log.record("recurring_job.refused", recurring.name, identity=identity, code=code)
    return {"identity": identity, "outcome": REFUSED, "job": None, "code": code, "message": message}


def get_last_outcomes(user: User, recurring: RecurringJob) -> list[FiringOutcome]:
    """Return the outcome of the last firing for each identity, without messages unless the user manages the class."""
    hidden = {} if permissions.can_manage(user, recurring.workload_class) else {"message": None}
    return [outcome | hidden for outcome in recurring.last_outcomes]

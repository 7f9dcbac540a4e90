"""Inserting admitted jobs into the queue, with their encrypted inputs, under the locks of their classes."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django.db import transaction

from apps.core.db import raw_sql
from apps.core.encryption import DataKey
from apps.core.errors import Refusal
from apps.core.events import event_log
from apps.jobs import inputs
from apps.jobs.admission import backpressure, sql
from apps.jobs.admission.parsing import Submission
from apps.jobs.models import Asset, Job, JobInput
from apps.jobs.queue import claimable
from apps.policies.models import WorkloadClass

_SCHEDULING_FIELDS = {"region", "profile", "identity", "timeout_s", "start_within_s", "repeatable"}


class EncryptedInput(NamedTuple):
    key: DataKey
    columns: dict[str, Any]
    """The values for a JobInput, apart from its job and its wrapped key."""
    assets: list[dict[str, Any]]


class AdmittedJob(NamedTuple):
    """An unsaved job that has passed the checks of policy and capacity."""

    job: Job
    input: EncryptedInput
    not_before: datetime | None
    max_wait_s: float


def encrypt(submission: Submission) -> EncryptedInput:
    request = submission.request
    plain = inputs.PlainInput(submission.work(), submission.html, request.webhook)
    terms = raw_sql.to_db_value(JobInput, "terms", request.model_dump(exclude_unset=True, include=_SCHEDULING_FIELDS))
    assets = [inputs.asset_columns(plain.key, name, data) for name, data in submission.assets.items()]
    return EncryptedInput(plain.key, plain.columns() | {"terms": terms, "acts": submission.acts}, assets)


def enqueue(admitted: Sequence[AdmittedJob]) -> dict[UUID, Refusal]:
    """Queue the jobs in order. Return the refusals, by job id, of those whose class has since filled or paused."""
    refusals: dict[UUID, Refusal] = {}
    while admitted:
        with transaction.atomic():
            # A class's lock makes the count of queued jobs exact, and makes `queued_at` follow the commit order.
            classes = _lock_classes([new.job.workload_class_id for new in admitted])
            locked = list(itertools.takewhile(lambda new: new.job.workload_class_id in classes, admitted))  # noqa: B023
            refusals |= _insert(locked, classes)
        admitted = admitted[len(locked) :]
    return refusals


def _lock_classes(class_ids: Sequence[int]) -> dict[int, WorkloadClass]:
    """Lock the first class, and those of the others that are not locked. Waiting for several could deadlock."""
    [first] = raw_sql.fetch_all(sql.LOCK_CLASS, [class_ids[0]])
    other_ids = list(set(class_ids) - {class_ids[0]})
    others = raw_sql.fetch_all(sql.LOCK_UNLOCKED_CLASSES, [other_ids]) if other_ids else []
    classes = (sql.CLASS_QUEUE_BOUND.read(iter(row)) for row in (first, *others))
    return {workload_class.pk: workload_class for workload_class in classes}


def _insert(admitted: Sequence[AdmittedJob], classes: Mapping[int, WorkloadClass]) -> dict[UUID, Refusal]:
    refusals: dict[UUID, Refusal] = {
        new.job.pk: refusal
        for new in admitted
        if (refusal := backpressure.get_pause_refusal(classes[new.job.workload_class_id]))
    }
    serving = [new for new in admitted if new.job.pk not in refusals]
    params = {"jobs": json.dumps(list(_build_rows(serving, classes)), default=str)}
    rows = event_log.record_each_with_change(sql.INSERT_JOBS, params, "job.queued", wake=True)
    times_by_id, stored = {job_id: times for job_id, _, _, *times in rows}, []
    for job, encrypted, *_ in serving:
        if times := times_by_id.get(str(job.pk)):
            job.created_at, job.queued_at, job.start_by = times
            job.due_at, job._state.adding = job.queued_at, False
            stored.append((job, encrypted))
        else:
            refusals[job.pk] = backpressure.build_queue_full_error(classes[job.workload_class_id], 1)
    insert_inputs(stored)
    return refusals


def _build_rows(admitted: Sequence[AdmittedJob], classes: Mapping[int, WorkloadClass]) -> Iterator[dict[str, Any]]:
    earlier_in_class: Counter[int] = Counter()
    behind = claimable.are_behind([(new.job.identity_id, new.not_before) for new in admitted])
    for position, (job, _, not_before, max_wait_s) in enumerate(admitted):
        job.is_behind, class_id = behind[position], job.workload_class_id
        yield {column: getattr(job, column) for column in sql.JOB_COLUMN_TYPES} | {
            "position": position,
            "not_before": not_before and not_before.timestamp(),
            "max_wait_s": max_wait_s,
            "max_queued": classes[class_id].queue_max_jobs - earlier_in_class[class_id],
            "pool": job.workload_class.pool,
            "event_data": {"submitter": job.submitter.username, "class": job.workload_class.name},
        }
        earlier_in_class[class_id] += 1


def insert_inputs(jobs: Sequence[tuple[Job, EncryptedInput]]) -> None:
    """Store each job's input. The caller holds a lock on the job's class.

    A key rotation waits for that lock, so it misses no input whose key was wrapped with the previous system key.
    """
    wrapped_keys = DataKey.wrap_all([encrypted.key for _, encrypted in jobs], inputs.KEY)
    rows = [
        encrypted.columns | {"job": job.pk, "wrapped_key": wrapped_key}
        for (job, encrypted), wrapped_key in zip(jobs, wrapped_keys, strict=True)
    ]
    raw_sql.execute_many(sql.INSERT_INPUT, rows)
    if assets := [Asset(input_id=job.pk, **asset) for job, encrypted in jobs for asset in encrypted.assets]:
        Asset.objects.bulk_create(assets)

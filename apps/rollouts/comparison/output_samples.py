"""Store the job outputs that a comparison samples. They go through storage, because the sides may be on two hosts."""

import io
import json
import secrets
from datetime import timedelta
from typing import IO

from django.contrib.auth.models import User
from django.core import files
from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import F, Q, QuerySet, Sum, Value
from django.db.models.functions import Now

from apps.core.storage import backup_lock, deletion_queue
from apps.core.units import MB
from apps.fleet.models import Reservation
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.models import JobState
from apps.jobs.trials import settling
from apps.policies import permissions
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.evidence import Side
from apps.rollouts.models import OPEN_STATES, Comparison, ComparisonFile
from apps.rollouts.output_diff.samples import OutputFile

MIN_SAMPLES = 4
SAMPLES_PER_SET = 8
"""For each side. A difference that only a few samples show must be confirmed by a second set."""
_LARGE_OUTPUT_BYTES = 100 * MB
"""Once a side has stored this much, each block contributes one sample instead of two."""
_DELETE_BATCH_SIZE = 200
MARKED_SIDE = "marked"


def store_file(comparison: Comparison, file: OutputFile, **fields: object) -> None:
    _save(comparison, io.BytesIO(file.data), content_type=file.content_type, bytes=file.size, **fields)


def _save(comparison: Comparison, stream: IO[bytes], **fields: object) -> None:
    # Create the row first, so that a crash in between leaves no orphaned file.
    row = comparison.files.create(key=f"comparisons/{comparison.pk}-{secrets.token_hex(8)}", **fields)
    default_storage.save(row.key, files.File(stream))


def collect_samples(comparison: Comparison, side: Side, reservation: Reservation, *, settles_alone: bool) -> None:
    """Store the outputs of the last and the first correct job of the block that has just run.

    A half-drawn page among the baseline's samples would pass for normal variation, and hide a real difference.
    """
    stored = comparison.files.filter(side=side)
    count = stored.order_by().values("sample").distinct().count()
    is_large = stored.aggregate(size=Sum("bytes", default=0))["size"] > _LARGE_OUTPUT_BYTES
    wanted = max(0, min(1, MIN_SAMPLES - count) if is_large else min(2, 2 * SAMPLES_PER_SET - count))
    succeeded = reservation.jobs.filter(state=JobState.SUCCEEDED, input_removed=False).order_by("-finished_at")
    jobs = [job for job in succeeded if not settling.counts_as_failed(job.warnings, settles_alone=settles_alone)]
    for number, job in enumerate(list(dict.fromkeys(jobs[:1] + jobs[-1:]))[:wanted], count):
        values = OutputFile("application/json", json.dumps(job.result or {}).encode())
        store_file(comparison, values, side=side, sample=number, name="")
        for artifact in job.artifacts.all():
            fields = {"name": artifact.name, "content_type": artifact.content_type, "bytes": artifact.bytes}
            with artifact_storage.open_file(artifact) as stream:
                _save(comparison, stream, side=side, sample=number, **fields)


def get_shown_files(user: User, comparison: Comparison) -> QuerySet[ComparisonFile]:
    message = "A comparison's outputs are for its class's owner and admins."
    permissions.require(rollout_permissions.can_view_outputs(user, comparison), message)
    return comparison.files.filter(is_shown=True)


def open_file(row: ComparisonFile) -> IO[bytes]:
    return default_storage.open(row.key)


def delete_expired_files() -> bool:
    """Delete a batch of files that are not shown or are past the class's retention. Return true if more are due."""
    kept = F("comparison__workload_class__retain_artifacts_days") * Value(timedelta(days=1))
    ended = ComparisonFile.objects.exclude(comparison__state__in=OPEN_STATES)
    due = list(ended.filter(Q(is_shown=False) | Q(comparison__finished_at__lt=Now() - kept))[:_DELETE_BATCH_SIZE])
    with transaction.atomic():
        if not backup_lock.may_delete_files():
            return False
        deletion_queue.enqueue(row.key for row in due)
        ComparisonFile.objects.filter(pk__in=[row.pk for row in due]).delete()
    deletion_queue.delete_due()
    return len(due) == _DELETE_BATCH_SIZE

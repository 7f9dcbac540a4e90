"""The outputs that a comparison judges. They pass through storage, since its two sides may be on two hosts."""

import io
import json
import secrets
from datetime import timedelta
from typing import IO

from django.contrib.auth.models import User
from django.core import files
from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import Count, F, Q, QuerySet, Sum, Value
from django.db.models.functions import Now

from apps.core.storage import backup_lock, deletion_queue
from apps.fleet.models import Reservation
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.models import JobState
from apps.jobspec.attempt import MB
from apps.policies import permissions
from apps.rollouts.evidence import Side
from apps.rollouts.models import OPEN_STATES, Comparison, ComparisonFile
from apps.rollouts.output_diff import OutputFile

MIN_SAMPLES = 4
SAMPLES_PER_SET = 8
"""Of each side. A difference that few of them show is looked for again in a second set."""
_LARGE_OUTPUT_BYTES = 100 * MB
"""Past this on one side, a block gives one sample and not two."""
MARKED_SIDE = "marked"


def store_file(
    comparison: Comparison, side: str, sample: int, name: str, file: OutputFile, *, is_shown: bool = False
) -> None:
    stream = io.BytesIO(file.data)
    _save(
        comparison,
        stream,
        side=side,
        sample=sample,
        name=name,
        content_type=file.content_type,
        bytes=file.size,
        is_shown=is_shown,
    )


def _save(comparison: Comparison, stream: IO[bytes], **fields: object) -> None:
    # The row first, so that a process which dies in between leaves no file that nothing names.
    row = comparison.files.create(key=f"comparisons/{comparison.pk}-{secrets.token_hex(8)}", **fields)
    default_storage.save(row.key, files.File(stream))


def collect_samples(comparison: Comparison, side: Side, reservation: Reservation) -> None:
    """From the block that has just run: its last job, and its first."""
    so_far = comparison.files.filter(side=side).aggregate(
        count=Count("sample", distinct=True), size=Sum("bytes", default=0)
    )
    done = list(reservation.jobs.filter(state=JobState.SUCCEEDED, input_removed=False).order_by("-finished_at"))
    is_large = so_far["size"] > _LARGE_OUTPUT_BYTES
    wanted = max(
        0, min(1, MIN_SAMPLES - so_far["count"]) if is_large else min(2, 2 * SAMPLES_PER_SET - so_far["count"])
    )
    for number, job in enumerate(list(dict.fromkeys(done[:1] + done[-1:]))[:wanted], so_far["count"]):
        store_file(comparison, side, number, "", OutputFile("application/json", json.dumps(job.result or {}).encode()))
        for artifact in job.artifacts.all():
            with artifact_storage.open_file(artifact) as stored:
                _save(
                    comparison,
                    stored,
                    side=side,
                    sample=number,
                    name=artifact.name,
                    content_type=artifact.content_type,
                    bytes=artifact.bytes,
                )


def can_view_outputs(user: User, comparison: Comparison) -> bool:
    """Its files, and the names of its outputs, which a site may have chosen."""
    return permissions.can_manage(user, comparison.workload_class)


def get_shown_files(user: User, comparison: Comparison) -> QuerySet[ComparisonFile]:
    permissions.require(
        can_view_outputs(user, comparison), "A comparison's outputs are for its class's owner and admins."
    )
    return comparison.files.filter(is_shown=True)


def open_file(row: ComparisonFile) -> IO[bytes]:
    return default_storage.open(row.key)


def delete_expired_files() -> bool:
    """Removes what is not shown, and what the class no longer keeps. Says whether more is due."""
    kept = F("comparison__workload_class__retain_artifacts_days") * Value(timedelta(days=1))
    ended = ComparisonFile.objects.exclude(comparison__state__in=OPEN_STATES)
    due = list(ended.filter(Q(is_shown=False) | Q(comparison__finished_at__lt=Now() - kept))[:200])
    with transaction.atomic():
        if not backup_lock.may_delete_files():
            return False
        deletion_queue.enqueue(row.key for row in due)
        ComparisonFile.objects.filter(pk__in=[row.pk for row in due]).delete()
    deletion_queue.delete_due()
    return len(due) == 200

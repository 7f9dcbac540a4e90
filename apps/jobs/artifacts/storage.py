"""Artifact files in storage. A file is written before its row, so a row never points at a missing file."""

import itertools
from collections.abc import Sequence
from typing import IO

from django.core.files.base import File
from django.core.files.storage import default_storage

from apps.core.storage import deletion_queue
from apps.jobs.models import Artifact, ArtifactPurpose, Attempt
from apps.jobspec.artifact_files import open_content
from apps.jobspec.outcome import FAILURE_CAPTURE, AttemptOutcome, Capture

_BATCH_SIZE = 200


def _build_key(attempt: Attempt, index: int) -> str:
    """Build a storage key from the attempt alone, so that files left by a worker that died can be found."""
    job = attempt.job_id.hex
    return f"{job[:2]}/{job}-{attempt.number}-{index}"


def _get_purpose(capture: Capture) -> ArtifactPurpose:
    if capture.is_output:
        return ArtifactPurpose.OUTPUT
    if capture.is_diagnostic or capture.name == FAILURE_CAPTURE:
        return ArtifactPurpose.DIAGNOSTIC
    return ArtifactPurpose.STEP


def save_files(attempt: Attempt, outcome: AttemptOutcome) -> Sequence[Artifact]:
    """Write the outcome's files to storage, and return their unsaved rows."""
    return [
        Artifact(
            job_id=attempt.job_id,
            name=capture.name,
            purpose=_get_purpose(capture),
            content_type=capture.content_type,
            bytes=len(capture.data),
            key=default_storage.save(_build_key(attempt, index), File(open_content(capture.data))),
        )
        for index, capture in enumerate(outcome.captures)
    ]


def delete_stray_files() -> bool:
    """Delete the files of attempts that were lost or retried. Return true if more are left."""
    # Until its slot is released, the attempt's worker may still be writing.
    due = list(Attempt.objects.filter(has_stray_files=True, lease__released_at__isnull=False)[:_BATCH_SIZE])
    for attempt in due:
        keys = (_build_key(attempt, index) for index in itertools.count())
        deletion_queue.enqueue(itertools.takewhile(default_storage.exists, keys))
        Attempt.objects.filter(pk=attempt.pk).update(has_stray_files=False)
    deletion_queue.delete_due()
    return len(due) == _BATCH_SIZE


def open_file(artifact: Artifact) -> IO[bytes]:
    return default_storage.open(artifact.key)

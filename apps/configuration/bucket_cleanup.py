"""Periodic work on an S3 bucket: rewrite the marker, abort interrupted uploads, and remove deleted files' versions."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING
from uuid import UUID

from django.db.models.functions import Now

from apps.core.db import clock
from apps.core.errors import Conflict
from apps.core.models import BucketCleanup
from apps.core.storage import buckets, marker
from apps.core.storage.buckets import FILE_KEY, PermissionMissing
from apps.core.storage.errors import StorageUnavailable
from apps.jobs.models import Artifact
from apps.rollouts.models import ComparisonFile

if TYPE_CHECKING:
    from apps.core.storage.s3 import BucketStorage

logger = logging.getLogger(__name__)

STALE_UPLOAD_AGE = timedelta(days=1)
TIME_BUDGET_S = 10
"""After this long, the scan of versions pauses, so that the host's other periodic tasks can run."""
_CLAIM_TIMEOUT = timedelta(minutes=10)
"""A task whose host died, or whose storage was unreachable, runs again after this long."""
_RETRY_AFTER_DENIAL = timedelta(hours=1)

Task = Callable[["BucketStorage", BucketCleanup], None]
"""It sets `cursor` on the row if it has more to do, and `missing_permission` if S3 denied part of its work."""


@contextlib.contextmanager
def _continue_on_error(name: str, progress: BucketCleanup) -> Iterator[None]:
    """Record a failure that may concern only this object, so that the task goes on with the others."""
    try:
        yield
    except PermissionMissing as denied:
        progress.missing_permission = denied.permission
    except StorageUnavailable as error:
        logger.warning("Bucket cleanup skipped %s until its next run. %s", name, str(error))


def _abort_uploads(bucket: "BucketStorage", progress: BucketCleanup) -> None:
    for name, upload_id in bucket.list_uploads_started_before(clock.now() - STALE_UPLOAD_AGE):
        if FILE_KEY.fullmatch(name):  # another program, or a system with a longer prefix, may upload here too
            with _continue_on_error(name, progress):
                bucket.abort_upload(name, upload_id)


def _delete_versions(bucket: "BucketStorage", progress: BucketCleanup) -> None:
    deadline = time.monotonic() + TIME_BUDGET_S
    try:
        names, cursor = bucket.list_names_with_old_versions(after=progress.cursor)
    except StorageUnavailable:
        if bucket.has_version_id(marker.NAME):
            raise
        progress.cursor = ""
        return  # a bucket without versioning needs neither the permission nor a server that implements the request
    for name in names:
        if name == marker.NAME or _is_deleted_file(name):
            with _continue_on_error(name, progress):
                bucket.delete_old_versions(name)
        if time.monotonic() > deadline:
            cursor = name
            break
    progress.cursor = cursor


def _is_deleted_file(name: str) -> bool:
    """Return whether the key is ours and its row is gone. While it has a row, its versions can undo an accident."""
    if not (match := FILE_KEY.fullmatch(name)):
        return False
    rows = Artifact.objects.filter(job=UUID(match["job"])) if match["job"] else ComparisonFile.objects.all()
    return not rows.filter(key=name).exists()


_TASKS: dict[str, tuple[Task, timedelta]] = {
    # A lifecycle rule expires nothing that is under a day old.
    "marker": (lambda bucket, progress: marker.rewrite(), timedelta(hours=6)),
    "uploads": (_abort_uploads, timedelta(days=1)),
    "versions": (_delete_versions, timedelta(days=1)),
}
_CONSEQUENCES = {
    "uploads": "Interrupted multipart uploads stay in the bucket.",
    "versions": "Old versions of deleted files stay in the bucket. Object Lock has the same effect.",
}


def run_due() -> bool:
    """Run each task that is due and that no other host has taken. Return whether one has more to do."""
    if not (bucket := buckets.get_bucket()):
        return False
    BucketCleanup.objects.bulk_create([BucketCleanup(task=name) for name in _TASKS], ignore_conflicts=True)
    more = False
    for name, (task, interval) in _TASKS.items():
        if BucketCleanup.objects.filter(task=name, due_at__lte=Now()).update(due_at=Now() + _CLAIM_TIMEOUT):
            try:
                marker.verify(may_be_first=False)  # nothing is removed from another system's bucket
                more |= _run_task(bucket, BucketCleanup.objects.get(task=name), task, interval)
            except (Conflict, StorageUnavailable) as error:
                logger.warning("The bucket cleanup task `%s` failed, and will be retried. %s", name, str(error))
    return more


def _run_task(bucket: "BucketStorage", progress: BucketCleanup, task: Task, interval: timedelta) -> bool:
    if not progress.cursor:
        progress.missing_permission = ""
    try:
        task(bucket, progress)
    except PermissionMissing as denied:
        progress.cursor, progress.missing_permission, interval = "", denied.permission, _RETRY_AFTER_DENIAL
    if progress.missing_permission and not progress.cursor:
        logger.warning("S3 denies the permission %s. %s", progress.missing_permission, _CONSEQUENCES[progress.task])
    progress.due_at = clock.now() + (timedelta() if progress.cursor else interval)
    progress.save()
    return bool(progress.cursor)

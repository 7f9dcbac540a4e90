"""Delete stored files through a queue in the database, so that one failure blocks nothing else.

A caller queues the keys in the transaction that deletes their rows. So a file is always referenced by its row or by the
queue, and no request to the storage is made while a job's row is locked.
"""

import logging
import time
from collections.abc import Collection, Iterable
from datetime import timedelta

from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models.functions import Now

from apps.core.models import PendingDeletion
from apps.core.rendering.formats import pluralize
from apps.core.storage.errors import StorageUnavailable

logger = logging.getLogger(__name__)

BATCH_SIZE = 200
TIME_BUDGET_S = 10
"""A batch stops after this long, so that the host's other periodic tasks can run."""
_CLAIM_TIMEOUT = timedelta(minutes=5)
"""If a process dies with a batch, another takes it after this long."""
DUE = PendingDeletion.objects.filter(due_at__lte=Now())


def enqueue(keys: Iterable[str]) -> None:
    PendingDeletion.objects.bulk_create((PendingDeletion(key=key) for key in keys), 1000, ignore_conflicts=True)


def delete_due(keys: Collection[str] | None = None) -> bool:
    """Delete a batch of queued files, or only those among `keys`. Return whether to call again at once."""
    claimed, deadline = _claim(keys), time.monotonic() + TIME_BUDGET_S
    deleted: list[str] = []
    errors: dict[str, str] = {}
    for pending in claimed:
        try:
            default_storage.delete(pending.key)
        except (StorageUnavailable, OSError) as error:
            errors[pending.key] = str(error)
            _retry_later(pending)
        else:
            deleted.append(pending.key)
        if time.monotonic() > deadline:
            break
    untried = [pending.key for pending in claimed[len(deleted) + len(errors) :]]
    PendingDeletion.objects.filter(key__in=deleted).delete()
    PendingDeletion.objects.filter(key__in=untried).update(due_at=Now())
    if errors:
        count, (key, reason) = pluralize(len(errors), "file"), next(iter(errors.items()))
        logger.warning("Could not delete %s, and will retry. The first is %s: %s", count, key, reason)
    return bool(deleted) and (bool(untried) or len(claimed) == BATCH_SIZE)


def count_failed() -> int:
    """Return the number of files that the storage has failed to delete, and that wait for a retry."""
    return PendingDeletion.objects.filter(failures__gt=0).count()


@transaction.atomic
def _claim(keys: Collection[str] | None) -> list[PendingDeletion]:
    due = DUE if keys is None else DUE.filter(key__in=keys)
    # First attempts come before retries, so that any number of undeletable files cannot starve the rest.
    claimed = list(due.order_by("failures", "due_at").select_for_update(skip_locked=True)[:BATCH_SIZE])
    PendingDeletion.objects.filter(key__in=[pending.key for pending in claimed]).update(due_at=Now() + _CLAIM_TIMEOUT)
    return claimed


def _retry_later(pending: PendingDeletion) -> None:
    delay = timedelta(minutes=min(2 ** min(pending.failures, 6), 60))
    PendingDeletion.objects.filter(key=pending.key).update(failures=pending.failures + 1, due_at=Now() + delay)

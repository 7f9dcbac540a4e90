"""Encrypting the data keys of job inputs with the system's newest key, while jobs are being submitted."""

from collections.abc import Iterator
from dataclasses import dataclass
from uuid import UUID

from django.db import transaction

from apps.core.db import raw_sql
from apps.core.encryption import CannotDecrypt
from apps.jobs import inputs
from apps.jobs.models import JobInput
from apps.policies.models import WorkloadClass

BATCH_SIZE = 1000
_UPDATE = """
    UPDATE jobs_jobinput SET wrapped_key = new.key FROM unnest(%s::uuid[], %b::bytea[]) AS new (id, key)
    WHERE job_id = new.id
"""


@dataclass
class RewrapCounts:
    count: int = 0
    undecryptable: int = 0


def rewrap_all() -> RewrapCounts:
    """Rewrap the key of every stored input. Call it once the new key is first, outside a transaction."""
    _wait_for_submissions()
    counts = RewrapCounts()
    for job_ids in _iter_batches():
        # Retention deletes inputs in another order, so to wait for one row while holding others could deadlock.
        for locked in _rewrap(job_ids, counts, skip_locked=True):
            _rewrap([locked], counts, skip_locked=False)
    return counts


def _wait_for_submissions() -> None:
    """An input's key is wrapped under a lock on its class, so any with the previous key has committed after this."""
    for pk in WorkloadClass.objects.values_list("pk", flat=True):
        with transaction.atomic():
            WorkloadClass.objects.select_for_update().filter(pk=pk).exists()


def _iter_batches() -> Iterator[list[UUID]]:
    remaining = all_ids = JobInput.objects.order_by("pk").values_list("pk", flat=True)
    while job_ids := list(remaining[:BATCH_SIZE]):
        yield job_ids
        remaining = all_ids.filter(pk__gt=job_ids[-1])


@transaction.atomic
def _rewrap(job_ids: list[UUID], counts: RewrapCounts, *, skip_locked: bool) -> set[UUID]:
    """Return the ids that were skipped."""
    rows = JobInput.objects.select_for_update(no_key=True, skip_locked=skip_locked).filter(pk__in=job_ids)
    skipped, keys = set(job_ids), {}
    for row in rows.only("wrapped_key"):
        skipped.remove(row.pk)
        try:
            keys[row.pk] = row.key.wrap(inputs.KEY)
        except CannotDecrypt:
            counts.undecryptable += 1
    counts.count += raw_sql.execute(_UPDATE, [list(keys), list(keys.values())])
    return skipped

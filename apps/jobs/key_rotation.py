"""Encrypting the data keys of job inputs with the system's newest key, while jobs are being submitted."""

from dataclasses import dataclass
from uuid import UUID

from django.db import transaction

from apps.core.key_rotation import compute_ciphertexts, iter_id_batches
from apps.jobs import inputs
from apps.jobs.models import JobInput
from apps.policies.models import WorkloadClass

BATCH_SIZE = 1000


@dataclass
class RewrapCounts:
    count: int = 0
    undecryptable: int = 0


def rewrap_all() -> RewrapCounts:
    """Rewrap the key of every stored input. Call it once the new key is first, outside a transaction."""
    _wait_for_submissions()
    counts = RewrapCounts()
    for job_ids in iter_id_batches(JobInput.objects.all(), BATCH_SIZE):
        # Retention deletes inputs in another order, so to wait for one row while holding others could deadlock.
        for locked in _rewrap(job_ids, counts, skip_locked=True):
            _rewrap([locked], counts, skip_locked=False)
    return counts


def _wait_for_submissions() -> None:
    """Wait until every input that has the previous key is committed. A key is wrapped under its class's lock."""
    for pk in WorkloadClass.objects.values_list("pk", flat=True):
        with transaction.atomic():
            WorkloadClass.objects.select_for_update().filter(pk=pk).exists()


@transaction.atomic
def _rewrap(job_ids: list[UUID], counts: RewrapCounts, *, skip_locked: bool) -> set[UUID]:
    """Rewrap the keys of these jobs' inputs, and return the ids that were skipped."""
    rows = JobInput.objects.select_for_update(no_key=True, skip_locked=skip_locked).filter(pk__in=job_ids)
    keys, undecryptable = compute_ciphertexts(rows.only("pk"), "wrapped_key", inputs.KEY)
    rewrapped = [JobInput(job_id=job_id, wrapped_key=key) for job_id, key in keys.items()]
    # Faster than bulk_update. The rows are locked, so each one conflicts and only its key is written.
    JobInput.objects.bulk_create(rewrapped, update_conflicts=True, unique_fields=["job"], update_fields=["wrapped_key"])
    counts.count += len(rewrapped)
    counts.undecryptable += len(undecryptable)
    return set(job_ids) - keys.keys() - {row.pk for row in undecryptable}

"""Re-encrypt deliveries' webhook URLs with the newest key, while deliveries are being sent."""

from django.db import transaction

from apps.core.key_rotation import iter_id_batches, reencrypt_column
from apps.notifications.models import Delivery
from apps.notifications.queue import backlog

BATCH_SIZE = 1000


def reencrypt_urls() -> tuple[int, int]:
    """Return how many URLs were encrypted again, and how many could not be decrypted."""
    with transaction.atomic():
        backlog.lock()  # URLs are encrypted under this lock, so any with the previous key has committed after it
    reencrypted = undecryptable = 0
    for ids in iter_id_batches(Delivery.objects.exclude(sealed_url=None), BATCH_SIZE):
        count, failed_rows = reencrypt_column(Delivery.objects.filter(pk__in=ids).only("uuid"), "sealed_url")
        reencrypted += count
        undecryptable += len(failed_rows)
    return reencrypted, undecryptable

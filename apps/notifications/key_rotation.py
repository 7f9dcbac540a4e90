"""Re-encrypt deliveries' webhook URLs with the newest key, while deliveries are being sent."""

from django.db import transaction

from apps.core import encryption
from apps.notifications.models import Delivery
from apps.notifications.queue import backlog

BATCH_SIZE = 1000


def reencrypt_urls() -> tuple[int, int]:
    """Return how many URLs were encrypted again, and how many could not be decrypted."""
    with transaction.atomic():
        backlog.lock()  # URLs are encrypted under this lock, so any with the previous key has committed after it
    resealed = undecryptable = last_id = 0
    with_url = Delivery.objects.exclude(sealed_url=None).only("uuid", "sealed_url").order_by("pk")
    while batch := list(with_url.filter(pk__gt=last_id)[:BATCH_SIZE]):
        for delivery in batch:
            try:
                sealed_url = encryption.encrypt(delivery.url, delivery.seal_place)
            except encryption.CannotDecrypt:
                undecryptable += 1
            else:
                # The filter skips one that has been delivered meanwhile, which erased its URL.
                resealed += with_url.filter(pk=delivery.pk).update(sealed_url=sealed_url)
        last_id = batch[-1].pk
    return resealed, undecryptable

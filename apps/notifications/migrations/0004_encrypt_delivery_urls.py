from typing import Any

from django.db import migrations

from apps.core import encryption

BATCH = 1000


def encrypt_urls(apps: Any, schema_editor: Any) -> None:
    deliveries = apps.get_model("notifications", "Delivery").objects
    with_url, last_id = deliveries.exclude(url="").only("uuid", "url").order_by("pk"), 0
    while batch := list(with_url.filter(pk__gt=last_id)[:BATCH]):
        for delivery in batch:
            delivery.sealed_url = encryption.encrypt(delivery.url, f"webhook URL of delivery msg_{delivery.uuid.hex}")
        deliveries.bulk_update(batch, ["sealed_url"])
        last_id = batch[-1].pk


class Migration(migrations.Migration):
    dependencies = [("notifications", "0003_mark_failing_subscriptions")]

    operations = [
        migrations.RunPython(encrypt_urls),
        migrations.RemoveField("delivery", "url"),
        # A dropped column stays in the table's file until the table is rewritten.
        migrations.RunSQL(
            [
                "CLUSTER notifications_delivery USING notifications_delivery_pkey",
                "ALTER TABLE notifications_delivery SET WITHOUT CLUSTER",
            ]
        ),
    ]

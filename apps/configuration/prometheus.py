"""Render `/metrics`: the fleet's metrics, and gauges for notifications, backups and storage."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from apps.configuration import fleet_status
from apps.configuration.backups import history
from apps.core.storage import deletion_queue
from apps.core.storage.health import get_missing_permissions
from apps.incidents.prometheus import build_gauge, collect
from apps.notifications.models import Subscription
from apps.notifications.queue import backlog


def render_metrics() -> bytes:
    return generate_latest(_SystemCollector())


class _SystemCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        status, deliveries = fleet_status.get_status(), backlog.get_stats()
        yield from collect(status)
        failing = {failure.name for failure in status.failing_subscriptions}
        names = Subscription.objects.order_by("name").values_list("name", flat=True)
        text = "1 while the subscription's deliveries are lost or stuck."
        yield build_gauge("subscription_failing", text, ["subscription"], {(name,): name in failing for name in names})
        by_state: dict[tuple, float | None] = {(state,): count for state, count in deliveries.by_state.items()}
        yield build_gauge("deliveries", "Notifications that are kept, by state.", ["state"], by_state)
        for name, text, value in (
            ("delivery_age_seconds", "The wait of the oldest that is due.", deliveries.oldest_due_s),
            ("backup_age_seconds", "The age of the latest successful backup.", history.get_latest_age_s()),
            ("storage_failed_deletions", "Expired files that could not be deleted.", deletion_queue.count_failed()),
        ):
            yield build_gauge(name, text, [], {(): value})
        text = "1 for each permission that the bucket cleanup needs and S3 denies."
        missing: dict[tuple, float | None] = {(permission,): 1 for permission in get_missing_permissions()}
        yield build_gauge("storage_missing_permission", text, ["permission"], missing)

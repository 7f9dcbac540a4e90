"""The monitoring cycle: store readings, update alerts and advance incidents.

Every agent and web process polls it. Whichever locks the `Watch` row runs the cycle, so it continues while any is up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.db import transaction
from django.db.models.functions import Now

from apps.core.db import clock
from apps.incidents import periods
from apps.incidents.alerts import services as alert_services
from apps.incidents.metrics import counters, history
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Watch
from apps.incidents.response import automatic as automatic_response

POLL_INTERVAL_S = min(1, periods.to_seconds(1 / 4))
_DUE_AFTER = timedelta(seconds=periods.to_seconds(1) - POLL_INTERVAL_S / 2)
DUE = Watch.objects.filter(read_at__lte=Now() - _DUE_AFTER)


def create_watch_row() -> None:
    """Create the single `Watch` row, on first start."""
    Watch.objects.bulk_create([Watch(read_at=Now(), summed_up_at=Now())], ignore_conflicts=True)


@contextmanager
def lock() -> Iterator[FleetSnapshot]:
    """Lock the `Watch` row, so that a user's action does not run at the same time as a monitoring cycle."""
    with transaction.atomic():
        Watch.objects.select_for_update().get()
        yield FleetSnapshot(clock.now())


def run_cycle_if_due() -> None:
    counters.flush_refusal_counts()
    with transaction.atomic():
        for watch in DUE.annotate(now=Now()).select_for_update(skip_locked=True):
            run_cycle(watch, FleetSnapshot(watch.now))


def run_cycle(watch: Watch, fleet: FleetSnapshot) -> None:
    history.store_readings(fleet, watch.read_at)
    if with_summaries := fleet.at - watch.summed_up_at >= periods.to_timedelta(periods.SUMMARY - 1 / 2):
        history.store_summaries(watch.summed_up_at, fleet.at)
        watch.summed_up_at = fleet.at
    watch.read_at = fleet.at
    watch.save()
    alerts = alert_services.update_alerts(fleet, with_summaries=with_summaries)
    automatic_response.respond(fleet, alerts)

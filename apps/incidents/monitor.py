"""The monitoring cycle: store readings, update alerts and advance incidents.

Every agent and web process polls it. Whichever locks the `Watch` row runs the cycle, so it continues while any is up.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction

from apps.core.db import clock, raw_sql
from apps.incidents import periods
from apps.incidents.alerts import services as alert_services
from apps.incidents.metrics import counters as metric_counters
from apps.incidents.metrics import history
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Watch
from apps.incidents.response import automatic as automatic_response

POLL_INTERVAL_S = min(1, periods.to_seconds(1 / 4))
_DUE_AFTER_S = periods.to_seconds(1) - POLL_INTERVAL_S / 2
_DUE = """
    SELECT *, statement_timestamp() AS now FROM incidents_watch
    WHERE read_at <= statement_timestamp() - make_interval(secs => %s) FOR UPDATE SKIP LOCKED
"""
_BEGIN = (
    "INSERT INTO incidents_watch VALUES (true, statement_timestamp(), statement_timestamp()) ON CONFLICT DO NOTHING"
)


def create_watch_row() -> None:
    """Create the single `Watch` row, on first start."""
    raw_sql.execute(_BEGIN)


@contextmanager
def lock() -> Iterator[FleetSnapshot]:
    """Lock the `Watch` row, so that a user's action does not run at the same time as a monitoring cycle."""
    with transaction.atomic():
        Watch.objects.select_for_update().get()
        yield FleetSnapshot(clock.now())


def run_cycle_if_due() -> None:
    metric_counters.flush_refusal_counts()
    with transaction.atomic():
        for due in Watch.objects.raw(_DUE, [_DUE_AFTER_S]):
            run_cycle(due, FleetSnapshot(vars(due)["now"]))


def run_cycle(watch: Watch, fleet: FleetSnapshot) -> None:
    history.store_readings(fleet, watch.read_at)
    if with_summaries := fleet.at - watch.summed_up_at >= periods.to_timedelta(periods.SUMMARY - 1 / 2):
        history.store_summaries(watch.summed_up_at, fleet.at)
        watch.summed_up_at = fleet.at
    watch.read_at = fleet.at
    watch.save()
    alerts = alert_services.update_alerts(fleet, with_summaries=with_summaries)
    automatic_response.respond(fleet, alerts)

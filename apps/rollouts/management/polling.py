"""Wait for hosts and comparisons from a command. It polls, because LISTEN would wake it for every trial job."""

import time
from collections.abc import Callable, Sequence

from apps.core.db.outages import OutageLog
from apps.fleet import hosts
from apps.jobs import reaper
from apps.policies.models import Release
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.models import OPEN_STATES, Comparison

_POLL_INTERVAL_S = 0.5
_CLEANUP_INTERVAL_S = 5
_HOST_WAIT_S = 5


def get_hosts_without(release: Release) -> list[str]:
    return list(hosts.live().exclude(releases=release).order_by("name").values_list("name", flat=True))


def wait_for_hosts(release: Release) -> None:
    """Wait briefly for live hosts to report the build. Hosts on other machines have no copy to report."""
    until = time.monotonic() + _HOST_WAIT_S
    while get_hosts_without(release) and time.monotonic() < until:
        time.sleep(_POLL_INTERVAL_S)


def wait_for_comparisons(started: Sequence[Comparison], write: Callable[[str], None]) -> None:
    """Report the progress of the comparisons until all have ended."""
    labels = {row.pk: f"{row}, {row.workload_class} in {row.region}" for row in started}
    progress_rows = Comparison.objects.filter(pk__in=labels).order_by("pk").values_list("pk", "state", "progress")
    last_written: dict[int, str] = {}
    cleanup_at = 0.0
    outage = OutageLog("Polling the comparisons")
    while True:
        with outage.retrying():
            if time.monotonic() >= cleanup_at:  # no other process may be running to do this
                reaper.end_overdue()
                comparison_services.advance_queue()
                cleanup_at = time.monotonic() + _CLEANUP_INTERVAL_S
            rows = list(progress_rows.all())
            for pk, state, progress in rows:
                if last_written.get(pk) != (text := progress if state in OPEN_STATES else state):
                    last_written[pk] = text
                    write(f"{labels[pk]}: {text}")
            if not any(state in OPEN_STATES for _, state, _ in rows):
                return
            time.sleep(_POLL_INTERVAL_S)

"""Waiting for hosts, from a command. It polls: on a host that compares, a listener would wake for every trial job."""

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
    """Not for long, since a host on another machine has no copy to report."""
    until = time.monotonic() + _HOST_WAIT_S
    while get_hosts_without(release) and time.monotonic() < until:
        time.sleep(_POLL_INTERVAL_S)


def wait_for_comparisons(started: Sequence[Comparison], tell: Callable[[str], None]) -> None:
    """Until all have ended."""
    labels = {it.pk: f"{it}, {it.workload_class} in {it.region}" for it in started}
    light = Comparison.objects.filter(pk__in=labels).order_by("pk").values_list("pk", "state", "progress")
    told: dict[int, str] = {}
    mind_at = 0.0
    outage = OutageLog("Following the comparisons")
    while True:
        with outage.retrying():
            if time.monotonic() >= mind_at:  # with nothing else running, nobody would
                reaper.end_overdue()
                comparison_services.advance_queue()
                mind_at = time.monotonic() + _CLEANUP_INTERVAL_S
            rows = list(light.all())
            for pk, state, progress in rows:
                if told.get(pk) != (text := progress if state in OPEN_STATES else state):
                    told[pk] = text
                    tell(f"{labels[pk]}: {text}")
            if not any(state in OPEN_STATES for _, state, _ in rows):
                return
            time.sleep(_POLL_INTERVAL_S)

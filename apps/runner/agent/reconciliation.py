"""Find the groups whose worker is dead or silent, and clean up after them."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Count, F
from django.db.models.functions import Now

from apps.core.failures import Failure
from apps.core.system import processes
from apps.fleet.models import HEARTBEAT_TIMEOUT, Group, GroupState, Host
from apps.jobs import controls
from apps.jobs.lifecycle import attempt_finish, leases

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupSnapshot:
    """An open group as the agent sees it in one tick."""

    group: Group
    age_s: float
    silent_s: float
    busy: int
    """The number of its slots that are taken."""
    jobs: int
    """The number of attempts that the group has started."""


_SNAPSHOTS = Group.objects.exclude(state=GroupState.CLOSED).annotate(
    age=Now() - F("created_at"),
    silent=Now() - F("heartbeat_at"),
    busy=leases.count_slots("group"),
    jobs=Count("attempts"),
)
"""Built once, since the agent runs it in every tick."""


def take_snapshots(host: Host) -> list[GroupSnapshot]:
    return [
        GroupSnapshot(group, group.age.total_seconds(), group.silent.total_seconds(), group.busy, group.jobs)
        for group in _SNAPSHOTS.filter(host=host).order_by("pk")
    ]


def get_kill_reason(snapshot: GroupSnapshot, *, had_time_to_renew: bool) -> str | None:
    """Return why a started group must be killed, or None if it is healthy."""
    if snapshot.group.state == GroupState.PENDING:
        return None
    if not snapshot.group.process_refs[0].status():
        return "worker_died"
    return "worker_silent" if had_time_to_renew and snapshot.silent_s > HEARTBEAT_TIMEOUT.total_seconds() else None


def clean_up_group(
    group: Group, reason: str, *, kill: bool = True, blamed: Mapping[int, Failure] | None = None
) -> None:
    """Kill a group's processes, remove its files, and only then release its slots."""
    if kill and not processes.kill(group.process_refs):
        logger.error("Could not kill the processes of %s, so its slots stay taken.", group)
        return
    shutil.rmtree(group.folder, ignore_errors=True)
    attempt_finish.close_group(group, reason, failures_by_lease=blamed)


def clean_up_written_off(host: Host, *, since: datetime | None, kill: bool = True) -> None:
    """Clean up the groups that were marked closed when the host was retired while it was unreachable."""
    written_off = host.groups.filter(state=GroupState.CLOSED, reason=controls.HOST_RETIRED_REASON)
    for group in written_off.filter(closed_at__gte=since) if since else written_off:
        clean_up_group(group, group.reason, kill=kill)

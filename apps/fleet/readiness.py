"""Readiness probes: whether the fleet, or one host, could run a job now."""

from django.db.models.functions import Now

from apps.core.states import Mode
from apps.fleet import hosts, limits_in_force
from apps.fleet.models import HEARTBEAT_TIMEOUT, Group, GroupState, HostState


def get_fleet_problem() -> str | None:
    """Return why no job could run now, or None. The message is public, so it names no host or class."""
    if not (live := list(hosts.live())):
        return "No host is ready."
    if all(host.state == HostState.STANDBY and not hosts.get_releases(host).serving for host in live):
        return "No host holds an active release."
    if not (serving := [host for host in live if host.mode == Mode.SERVING]):
        return "Every host is paused, draining or retired."
    in_force = limits_in_force.load(serving[0].region_id)  # it has every region's reservations and restraints
    if not (serving := [host for host in serving if host.pk not in in_force.reservations]):
        return "Every host is reserved for trial jobs."
    if not (starting := [host for host in serving if not host.shortage]):
        return f"Every host is short of {' or '.join(sorted({host.shortage for host in serving}))}."
    if not (starting := [host for host in starting if not in_force.get_stopping_incident(host.pk)]):
        return "An incident has stopped every host."
    responsive = Group.objects.filter(host__in=starting, mode=Mode.SERVING, heartbeat_at__gt=Now() - HEARTBEAT_TIMEOUT)
    if responsive.filter(state__in=[GroupState.ACTIVE, GroupState.DRAINING], ready_at__isnull=False).exists():
        return None
    return "No host has a browser ready."


def get_host_problem(name: str) -> str | None:
    """Return why the host is not ready, or None. A rolling deploy waits for this before it stops an old host."""
    host = hosts.live().filter(name=name).first() if name.isprintable() else None
    if host is None:
        return "That host is not ready."
    if host.state == HostState.READY:
        return None
    releases = hosts.get_releases(host)
    # An old host that some class still needs counts as ready. Otherwise a deploy would remove it first.
    is_old = bool(releases.serving) and all(release_id > max(releases.installed) for release_id in releases.missing)
    return None if is_old else "That host lacks an active release."

"""Whether a job could run now."""

from django.db.models.functions import Now

from apps.core.states import Mode
from apps.fleet import hosts
from apps.fleet.models import (
    HEARTBEAT_TIMEOUT,
    Group,
    GroupState,
    HostState,
    Level,
    Reservation,
    ReservationState,
    Restraint,
)


def get_fleet_problem() -> str | None:
    """It is told to anyone who asks, so it names nothing."""
    live = list(hosts.live())
    if live and all(host.state == HostState.STANDBY and not hosts.get_releases(host).serving for host in live):
        return "No host holds an active release."
    if not live:
        return "No host is ready."
    if not (serving := [host for host in live if host.mode == Mode.SERVING]):
        return "Every host is paused, draining or retired."
    reserved = set(Reservation.objects.exclude(state=ReservationState.ENDED).values_list("host", flat=True))
    if not (serving := [host for host in serving if host.pk not in reserved]):
        return "Every host is reserved for trial jobs."
    stopped = set(Restraint.objects.filter(level__in=[Level.STOPPED, Level.OUT]).values_list("host", flat=True))
    if not (starting := [host for host in serving if not host.shortage]):
        return f"Every host is short of {' or '.join(sorted({host.shortage for host in serving}))}."
    if not (starting := [host for host in starting if host.pk not in stopped]):
        return "An incident has stopped every host."
    answering = Group.objects.filter(host__in=starting, mode=Mode.SERVING, heartbeat_at__gt=Now() - HEARTBEAT_TIMEOUT)
    if answering.filter(state__in=[GroupState.ACTIVE, GroupState.DRAINING], ready_at__isnull=False).exists():
        return None
    return "No host has a browser ready."


def get_host_problem(name: str) -> str | None:
    """For a rolling deploy, which must not stop an old host for one that cannot take its work."""
    host = hosts.live().filter(name=name).first() if name.isprintable() else None
    if host is None:
        return "That host is not ready."
    if host.state == HostState.READY:
        return None
    stock = hosts.get_releases(host)
    # An old host that some class still needs is ready. Were it not, a deploy would remove it first.
    is_old = bool(stock.serving) and all(it > max(stock.installed) for it in stock.missing)
    return None if is_old else "That host lacks an active release."

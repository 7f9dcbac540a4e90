"""Whether a job could run now."""

from django.db.models.functions import Now

from apps.fleet import hosts
from apps.fleet.models import SILENCE, Group, GroupState


def obstacle() -> str | None:
    """It is told to anyone who asks, so it names nothing."""
    answering = Group.objects.filter(host__in=hosts.live(), heartbeat_at__gt=Now() - SILENCE, ready_at__isnull=False)
    if answering.filter(state__in=[GroupState.ACTIVE, GroupState.DRAINING]).exists():
        return None
    return "No host has a browser ready." if hosts.live().exists() else "No host is running."

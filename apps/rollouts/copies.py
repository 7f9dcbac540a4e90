"""This machine's copies of releases' browsers: those that the fleet needs, and removing the rest."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q

from apps.browser import builds
from apps.core import events, locks, programs
from apps.core.errors import Unavailable
from apps.fleet.models import Group, GroupState
from apps.jobs import reservations
from apps.policies import access, audit
from apps.policies.models import ClassRelease, Release, ReleaseState
from apps.rollouts import promotions, standing


class Spare(NamedTuple):
    folder: Path
    releases: list[str]
    bytes: int


def needed() -> list[Release]:
    """Those that jobs run on, and those that a rollback would go to."""
    running = ClassRelease.objects.filter(state__in=[ReleaseState.ACTIVE, ReleaseState.CANARY])
    last = filter(None, map(promotions.undoable, standing.places()))
    found = {Release.objects.default(), *(it.release for it in running), *(it.baseline for it in last)}
    return sorted(filter(None, found), key=lambda it: it.pk)


def spare(actor: User) -> list[Spare]:
    """Those that only retired releases have. One folder can serve several, as with other launch options."""
    access.require(access.is_admin(actor), "Only an admin can remove the copies of browsers.")
    is_running = Q(pk__in=Group.objects.exclude(state=GroupState.CLOSED).values("release"))
    is_on_trial = Q(pk__in=reservations.live().values("release"))
    staying = {*needed(), *Release.objects.filter(~Q(state=ReleaseState.RETIRED) | is_running | is_on_trial)}
    users: dict[Path, list[Release]] = defaultdict(list)
    for release in Release.objects.order_by("pk"):
        if (program := builds.kept(release.digest)) and (folder := programs.copy_around(program)):
            users[folder].append(release)
    return [
        Spare(folder, [it.name for it in releases], programs.size(folder))
        for folder, releases in users.items()
        if staying.isdisjoint(releases)
    ]


@transaction.atomic
def prune(actor: User) -> list[Spare]:
    locks.hold("policy")  # so that none of them is promoted meanwhile
    for it in (found := spare(actor)):
        try:
            programs.remove(it.folder)
        except OSError as error:
            raise Unavailable(f"Cannot remove {it.folder}: {error.strerror}.") from error
        for name in it.releases:
            audit.log("release.pruned", name, actor)
            events.wake_hosts("release.kept", name)
    return found

"""Find the browser builds on this machine that the fleet still needs, and delete the rest."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q

from apps.core.db import advisory_locks
from apps.core.errors import Unavailable
from apps.core.events import event_log
from apps.core.system import executable_copies
from apps.fleet.models import Group, GroupState
from apps.jobs.trials import reservations
from apps.machine import browser_builds
from apps.policies import audit, permissions
from apps.policies.models import ClassRelease, Release, ReleaseState
from apps.rollouts.releases import active_release


class UnusedBuild(NamedTuple):
    folder: Path
    releases: list[str]
    bytes: int


def get_needed_releases() -> list[Release]:
    """Return the releases that jobs run on, and those that a rollback would restore."""
    running = ClassRelease.objects.filter(state__in=[ReleaseState.ACTIVE, ReleaseState.CANARY])
    undoable = filter(None, (scope.get_undoable_promotion() for scope in active_release.get_class_regions()))
    needed = {Release.objects.default(), *(row.release for row in running), *(row.baseline for row in undoable)}
    return sorted(filter(None, needed), key=lambda release: release.pk)


def get_unused_builds(actor: User) -> list[UnusedBuild]:
    folders = _get_unused_folders(actor)
    return [UnusedBuild(folder, names, executable_copies.get_size(folder)) for folder, names in folders.items()]


def _get_unused_folders(actor: User) -> dict[Path, list[str]]:
    """Return the folders that only past releases use. Releases that differ only in launch options share a folder."""
    permissions.require(permissions.is_admin(actor), "Only an admin can remove the copies of browsers.")
    is_past = Q(state__in=[ReleaseState.RETIRED, ReleaseState.ROLLED_BACK])
    is_running = Q(pk__in=Group.objects.exclude(state=GroupState.CLOSED).values("release"))
    is_on_trial = Q(pk__in=reservations.live().values("release"))
    current = Release.objects.filter(~is_past | is_running | is_on_trial)
    in_use = {release.name for release in (*get_needed_releases(), *current)}
    folders: dict[Path, list[str]] = defaultdict(list)
    for release in Release.objects.order_by("pk"):
        program = browser_builds.find_stored_build(release.digest)
        if program and (folder := executable_copies.find_containing_copy(program)):
            folders[folder].append(release.name)
    return {folder: names for folder, names in folders.items() if in_use.isdisjoint(names)}


def prune(actor: User, chosen: Iterable[UnusedBuild]) -> list[UnusedBuild]:
    """Delete the chosen builds that are still unused, and return them."""
    try:
        removed = [build for build in chosen if _move_to_trash(actor, build)]
        executable_copies.empty_trash()
    except OSError as error:
        raise Unavailable(f"Cannot remove {error.filename}: {error.strerror}.") from error
    return removed


@transaction.atomic
def _move_to_trash(actor: User, build: UnusedBuild) -> bool:
    advisory_locks.acquire("policy")  # so that the release is not promoted meanwhile
    if build.folder not in _get_unused_folders(actor):
        return False
    for name in build.releases:
        audit.log("release.pruned", name, actor)
        event_log.notify_hosts("release.kept", name)
    executable_copies.move_to_trash(build.folder)
    return True

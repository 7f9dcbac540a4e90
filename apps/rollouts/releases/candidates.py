"""Add candidate releases, send reminders about them, and discard them."""

from collections.abc import Sequence
from datetime import timedelta

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models.functions import Now

from apps.core.db import advisory_locks
from apps.core.errors import Conflict, Invalid
from apps.core.events import event_log
from apps.core.fields import validate_name
from apps.core.models import Event
from apps.machine import browser_builds, release_options
from apps.policies import audit, permissions
from apps.policies.models import ClassRelease, Release, ReleaseState
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.releases import active_release
from apps.rollouts.releases.active_release import ClassRegion
from apps.runner.agent import browser_check, inventory

REMINDER_INTERVAL = timedelta(days=1)


def add(actor: User, name: str, browser: str, launch_options: Sequence[str] = ()) -> Release:
    """Register a release and copy its build to this machine. An existing name is accepted only for the same build."""
    permissions.require(permissions.is_admin(actor), "Only an admin can add a release.")
    try:
        validate_name(name)
    except ValidationError as error:
        raise Invalid(error.messages[0], "NAME") from None
    if name == "rollback":
        raise Invalid("That name is taken by the API.", "NAME")
    launch_options = release_options.validate_options(launch_options)
    if not Release.objects.exists():
        raise Conflict("There is no active release to be a candidate beside. Start a host first.")
    build = browser_builds.store_build(browser_builds.resolve_browser(browser, "BROWSER_PATH"))
    browser_check.require_supported(build, launch_options)
    defaults = {"digest": build.digest, "version": build.version, "options": launch_options}
    defaults |= {"os_image": inventory.get_os_image(), "state": ReleaseState.CANDIDATE}
    with transaction.atomic():
        advisory_locks.acquire("policy")
        release, is_new = Release.objects.get_or_create(name=name, defaults=defaults)
        if (release.digest, release.options) != (build.digest, launch_options):
            raise Conflict(
                f"The release “{name}” is another build, or has other options, and never changes. Choose another name."
            )
        if is_new:
            audit.log("release.candidate", name, actor, version=build.version, digest=build.digest)
        event_log.notify_hosts("release.kept", name)
    return release


@transaction.atomic
def discard(actor: User, release: Release, reason: str = "") -> None:
    """Retire a candidate, which stops its reminders. It can still be compared and promoted."""
    rollout_permissions.require_can_discard(actor)
    advisory_locks.acquire("policy")
    if not Release.objects.filter(pk=release.pk, state=ReleaseState.CANDIDATE).update(state=ReleaseState.RETIRED):
        release.refresh_from_db()
        raise Conflict(f"The release “{release}” is {release.state}, and only a candidate can be discarded.")
    audit.log("release.retired", release.name, actor, reason, version=release.version)
    release.refresh_from_db()


def get_pending_class_regions(release: Release) -> list[ClassRegion]:
    """Return the classes that are on an earlier release and have not retired or rolled back this one."""
    if release.state in (ReleaseState.RETIRED, ReleaseState.ROLLED_BACK):
        return []
    past = ClassRelease.objects.filter(release=release, state__in=[ReleaseState.RETIRED, ReleaseState.ROLLED_BACK])
    declined = set(past.values_list("workload_class", "region"))
    return [
        scope
        for scope in active_release.get_class_regions_with_hosts()
        if scope.get_active_release().pk < release.pk and (scope.workload_class.pk, scope.region.pk) not in declined
    ]


def send_upgrade_reminders() -> None:
    """Log a daily reminder for each release that awaits promotion, because most upgrades are security fixes."""
    for release in Release.objects.filter(created_at__lt=Now() - REMINDER_INTERVAL, is_default=False):
        if waiting := get_pending_class_regions(release):
            with transaction.atomic():
                advisory_locks.acquire(f"reminder of {release.pk}")
                reminders = Event.objects.filter(subject=release.name, kind="release.waiting")
                if not reminders.filter(at__gt=Now() - REMINDER_INTERVAL).exists():
                    classes = sorted({scope.workload_class.name for scope in waiting})
                    event_log.record("release.waiting", release.name, version=release.version, classes=classes)

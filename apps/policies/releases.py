"""Registering and looking up browser releases."""

from django.contrib.auth.models import User
from django.db import transaction

from apps.core.auth import accounts
from apps.core.db import advisory_locks
from apps.core.errors import Invalid
from apps.core.events import event_log
from apps.core.models import Event
from apps.policies import profile_approvals
from apps.policies.models import Release, ReleaseState, WorkloadClass


def find_by_name_or_version(text: str, *place: str | int) -> list[Release]:
    """Return the release with that name, or else the releases whose version starts with it."""
    known = list(Release.objects.order_by("pk"))
    matches = [release for release in known if release.name == text] or [
        release for release in known if f"{release.version}.".startswith(f"{text}.")
    ]
    if not matches:
        hint = f"The newest are: {', '.join(map(str, known[-5:]))}." if known else "The first host to join adds one."
        raise Invalid(f"There is no release with the name or the version {text!r}. {hint}", *place)
    return matches


@transaction.atomic
def register(version: str, digest: str, os_image: str) -> Release:
    """Record a browser build. The first on a new system becomes active without evidence; later ones are candidates."""
    advisory_locks.acquire("policy")
    if known := Release.objects.filter(digest=digest).order_by("pk").first():
        return known
    is_first = not Release.objects.exists()
    release = Release.objects.create(
        name=f"{version}-{digest[:8]}" if Release.objects.filter(name=version).exists() else version,
        version=version,
        digest=digest,
        os_image=os_image,
        state=ReleaseState.ACTIVE if is_first else ReleaseState.CANDIDATE,
        is_default=is_first,
    )
    event_log.record(f"release.{release.state}", release.name, version=version, digest=digest)
    if is_first:
        # Classes that were created before any host joined had no release to approve their default profile on.
        waiting = WorkloadClass.objects.filter(profile__name=profile_approvals.DEFAULT_PROFILE, owner__is_active=True)
        waiting = waiting.exclude(owner__in=User.objects.filter(accounts.EXPIRED))
        services = User.objects.filter(service_account__isnull=False).values("username")
        by_services = Event.objects.filter(kind__in=["class.created", "class.changed"], actor__in=services)
        for workload_class in waiting.exclude(name__in=by_services.values("subject")):
            profile_approvals.approve_default(workload_class.owner, workload_class)
    return release

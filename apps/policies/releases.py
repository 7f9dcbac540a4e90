"""The record of browser builds."""

from django.db import transaction

from apps.core import events, locks
from apps.policies import approvals
from apps.policies.models import Release, ReleaseState, WorkloadClass


def active() -> Release | None:
    return Release.objects.filter(state=ReleaseState.ACTIVE).first()


@transaction.atomic
def register(version: str, digest: str, os_image: str) -> Release:
    """Records a build. The first on a new system is the unmeasured baseline; any later one is only a candidate."""
    locks.hold("policy")
    if known := Release.objects.filter(digest=digest).first():
        return known
    is_first = not Release.objects.exists()
    release = Release.objects.create(
        name=f"{version}-{digest[:8]}" if Release.objects.filter(name=version).exists() else version,
        version=version,
        digest=digest,
        os_image=os_image,
        state=ReleaseState.ACTIVE if is_first else ReleaseState.CANDIDATE,
    )
    events.log(f"release.{release.state}", release.name, version=version, digest=digest)
    if is_first:
        # Classes made before any host joined had no release to approve their default profile on.
        for workload_class in WorkloadClass.objects.filter(profile__name=approvals.DEFAULT_PROFILE):
            approvals.approve_default(workload_class.owner, workload_class)
    return release

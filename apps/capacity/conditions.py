"""Record the conditions under which evidence was gathered, and find what has changed since."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Protocol

from django.utils import timezone

from apps.capacity.evidence import Cause
from apps.capacity.models import Measurement
from apps.fleet import hosts
from apps.jobs.trials import services as trials
from apps.policies import audit
from apps.policies.models import ClassRelease, Profile, Region, Release, ReleaseState, WorkloadClass

_ABANDONED_AFTER = timedelta(hours=1)


class ConditionChange(NamedTuple):
    cause: str
    """One of a class's `remeasure_on`, `rollback`, `objectives`, `identities` or `age`."""
    message: str


class TrialEvidence(Protocol):
    """A measurement or a comparison."""

    workload_class: WorkloadClass
    region: Region
    release: Release
    shape: str
    os_image: str
    conditions: Any
    finished_at: datetime | None


def get_current_conditions(workload_class: WorkloadClass, region: Region) -> dict[str, dict[str, str]]:
    """Return a name and a digest for the class's representative job, profile, route and isolation.

    Every role can read the names, so the job's name includes none of its content.
    """
    job, policy = workload_class.representative or {}, workload_class.isolation
    profile = Profile.objects.filter(name=job.get("profile") or workload_class.profile.name).first()
    class_route = workload_class.class_routes.select_related("route").filter(region=region).first()
    route = class_route.route if class_route else None
    route_rules = route and [route.proxy_address, route.proxy_resolves, route.allow, route.deny, route.allow_private]
    if route and route_rules and route.trusted_cas:  # only when set, so that other routes keep their digests
        route_rules.append(route.trusted_cas)
    isolation = [policy.boundary, workload_class.pool, policy.require_sandbox]
    if policy.reuse:  # only when set, for the same reason
        isolation.append(sorted(policy.reuse.items()))
    facts: dict[str, tuple[object, Any]] = {
        "representative": (trials.describe_job(job), [job, workload_class.function, workload_class.login]),
        "profile": (profile, profile and [profile.name, profile.device().to_json()]),
        "route": (route, route and [route.name, route_rules, route.max_jobs, route.max_starts_per_minute]),
        "isolation": (policy, isolation),
    }
    return {
        cause: {"name": str(name or "none"), "digest": audit.fingerprint(f"{cause} of {workload_class}", value)}
        for cause, (name, value) in facts.items()
    }


def find_changes(evidence: TrialEvidence) -> list[ConditionChange]:
    """Return the changes that make the evidence stale. The list is empty while it is current."""
    workload_class = evidence.workload_class
    causes = {*workload_class.remeasure_on, "rollback"}
    candidates = (*_find_fleet_changes(evidence), *_find_policy_changes(evidence))
    changes = [change for change in candidates if change.cause in causes]
    if isinstance(evidence, Measurement):
        changes += _find_measurement_changes(evidence)
    days = workload_class.remeasure_after_days
    if evidence.finished_at and timezone.now() - evidence.finished_at > timedelta(days=days):
        changes.append(ConditionChange("age", f"It is more than {days:g} days old."))
    return changes


def get_hosts_in_use(workload_class: WorkloadClass, region: Region) -> list[hosts.EligibleHost]:
    """Return the eligible hosts, without those whose last heartbeat is long before the newest.

    A host that was replaced under another name is seldom retired, and must not keep old evidence current.
    """
    eligible = hosts.get_eligible(region, workload_class)
    last = max((host.heartbeat_at for host in eligible), default=None)
    return [host for host in eligible if last and last - host.heartbeat_at < _ABANDONED_AFTER]


def _find_fleet_changes(evidence: TrialEvidence) -> Iterator[ConditionChange]:
    release, region = evidence.release, evidence.region
    class_releases = ClassRelease.objects.filter(workload_class=evidence.workload_class, region=region)
    class_release = class_releases.filter(release=release).first()
    if class_release and evidence.finished_at:
        if class_release.rolled_back_at and evidence.finished_at < class_release.rolled_back_at:
            yield ConditionChange("rollback", f"The release “{release}” has been rolled back since.")
        elif class_release.state == ReleaseState.RETIRED and evidence.finished_at < class_release.since:
            active = Release.objects.active_for(evidence.workload_class, region)
            yield ConditionChange("release", f"The class has moved from the release “{release}” to “{active}”.")
    present = get_hosts_in_use(evidence.workload_class, region)
    if not (alike := [host for host in present if host.shape == evidence.shape]):
        shapes = "; ".join(sorted({host.shape for host in present})) or "none"
        message = f"No host has the measured shape ({evidence.shape}). The class has: {shapes}."
        yield ConditionChange("host_shape", message)
    elif evidence.os_image not in (images := {host.os_image for host in alike}):
        message = f"The OS image has changed from {evidence.os_image} to {'; '.join(sorted(images))}."
        yield ConditionChange("release", message)


def _find_policy_changes(evidence: TrialEvidence) -> Iterator[ConditionChange]:
    for cause, now in get_current_conditions(evidence.workload_class, evidence.region).items():
        then = evidence.conditions[cause]
        if then["digest"] != now["digest"]:
            how = "has been edited" if then["name"] == now["name"] else f"was {then['name']}, and is {now['name']} now"
            label = "representative job" if cause == "representative" else cause
            yield ConditionChange(cause, f"The {label} {how}.")


def _find_measurement_changes(measurement: Measurement) -> Iterator[ConditionChange]:
    workload_class, then = measurement.workload_class, measurement.evidence.objectives
    p95_s = workload_class.objective_p95_s
    if workload_class.objective_success_rate > then.success_rate or (p95_s and p95_s < (then.p95_s or p95_s + 1)):
        yield ConditionChange("objectives", "The objectives are stricter than those that it was judged by.")
    bottleneck, before = measurement.evidence.bottleneck, measurement.evidence.identities
    if bottleneck and bottleneck.cause == Cause.IDENTITY and (now := workload_class.identities.count()) > before:
        yield ConditionChange("identities", f"It was held back by {before} identities, and the class has {now} now.")

"""Load a region's hosts and their capacity for each class, once, for the rest of the planner."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from apps.capacity.evidence import Recommendation
from apps.capacity.models import Measurement
from apps.capacity.planner import arithmetic, recent_activity
from apps.capacity.planner.demand import RouteLimits
from apps.capacity.planner.host_sharing import HostCapacity
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Invalid
from apps.core.states import Mode
from apps.fleet import eligibility, hosts, limits, limits_in_force
from apps.fleet.limits import EffectiveLimit
from apps.fleet.limits_in_force import LimitsInForce
from apps.fleet.models import Host
from apps.policies.models import ClassRoute, Region, Route, WorkloadClass

_READINESS_SAMPLE_SIZE = 50
_MIN_JOB_S = 0.001


class ApprovedEvidence(NamedTuple):
    measurement: Measurement
    recommendation: Recommendation

    @property
    def slot_rate(self) -> float:
        """The confirmed rate per slot. For a lowered limit this is conservative, since fewer jobs each run faster."""
        return self.recommendation.confirmed_rate / self.recommendation.per_host


@dataclass(frozen=True)
class ClassSupply:
    """One class's route, limits and evidence in one region."""

    workload_class: WorkloadClass
    route: Route
    allowed: dict[Host, EffectiveLimit]
    """The limit on each host that serves the class. Reserved hosts count, since they return to service."""
    approved: list[ApprovedEvidence]
    """Ordered by preference: the active release, then a host shape that is in use, then the newest."""
    ceiling: int | None
    history: recent_activity.ClassHistory

    def get_evidence_for(self, host: Host) -> ApprovedEvidence:
        return next((row for row in self.approved if row.measurement.shape == host.shape), self.approved[0])

    @property
    def observed_s(self) -> float | None:
        return None if self.history.mean_s is None else max(_MIN_JOB_S, self.history.mean_s)

    @property
    def mean_s(self) -> float | None:
        """The mean job time from approved evidence, or else the observed one."""
        return max(_MIN_JOB_S, self.approved[0].recommendation.mean_s) if self.approved else self.observed_s

    @property
    def identity_slots(self) -> float:
        """The concurrency that the identities allow. With no history, every job is assumed to need one."""
        share = 1 if self.history.identity_share is None else self.history.identity_share
        return self.history.identities / share if self.history.identities and share else math.inf

    @property
    def route_limits(self) -> RouteLimits:
        route = self.route
        return RouteLimits(route.name, route.max_jobs or math.inf, (route.max_starts_per_minute or math.inf) / 60)

    def get_slot_capacities(self) -> dict[str, HostCapacity]:
        return {host.name: HostCapacity(limit.per_host, limit.carried) for host, limit in self.allowed.items()}

    def slot_rate(self, host: Host | None = None) -> float:
        if self.approved:
            return (self.get_evidence_for(host) if host else self.approved[0]).slot_rate
        assert self.mean_s is not None
        return 1 / self.mean_s

    def get_rate_capacities(self) -> dict[str, HostCapacity]:
        return {
            host.name: HostCapacity(limit.per_host * self.slot_rate(host), limit.carried * self.slot_rate(host))
            for host, limit in self.allowed.items()
        }


@dataclass(frozen=True)
class RegionSupply:
    region: Region
    serving: list[Host]
    in_force: LimitsInForce
    classes: dict[int, ClassSupply]


def get_class_region(workload_class: WorkloadClass, name: str | None) -> Region:
    """Return the named region, or else the class's default one. The class must have a route there."""
    regions = [class_route.region for class_route in workload_class.class_routes.select_related("region")]
    region = get_by_name(Region.objects.all(), name, "region") if name else next(iter(regions), None)
    if region is None or region not in regions:
        raise Invalid(f"The class {workload_class} has no route in {region or 'any region'}.", "region")
    return region


def get_readiness_stages_s(region_id: int) -> dict[str, float]:
    """Return the longest time of each readiness stage among the latest hosts, including those that have left."""
    ready = Host.objects.filter(region=region_id).exclude(ready_at=None).order_by("-ready_at")
    return arithmetic.get_slowest_stages(list(ready.values_list("stages_s", flat=True)[:_READINESS_SAMPLE_SIZE]))


def _load_approved_evidence(
    region: Region, in_force: LimitsInForce, shapes: set[str]
) -> dict[int, list[ApprovedEvidence]]:
    cited = Measurement.objects.filter(region=region, requests__limit__isnull=False, requests__limit__ended_at=None)
    by_class = defaultdict(list)

    def preference(row: Measurement) -> tuple[bool, bool, int]:
        return row.release_id != in_force.get_active_release_id(row.workload_class_id), row.shape not in shapes, -row.pk

    for measurement in sorted(cited, key=preference):
        if recommendation := measurement.evidence.recommendation:
            by_class[measurement.workload_class_id].append(ApprovedEvidence(measurement, recommendation))
    return by_class


def can_serve(host: Host, workload_class: WorkloadClass, in_force: LimitsInForce) -> bool:
    """Return true if the host may run the class, and holds its active release."""
    active_id = in_force.get_active_release_id(workload_class.pk)
    return eligibility.may_run(host, workload_class) and any(release.pk == active_id for release in host.releases.all())


def load_supply(region: Region) -> RegionSupply:
    in_force = limits_in_force.load(region.pk)
    serving = list(hosts.live().filter(region=region, mode=Mode.SERVING).prefetch_related("releases").order_by("name"))
    in_region = ClassRoute.objects.filter(region=region).select_related("route", "workload_class__isolation")
    class_routes = in_region.defer("workload_class__representative").order_by("workload_class__name")
    approved = _load_approved_evidence(region, in_force, {host.shape for host in serving})
    history = recent_activity.get_class_history([class_route.workload_class_id for class_route in class_routes])
    classes = {}
    for class_route in class_routes:
        workload_class, class_id = class_route.workload_class, class_route.workload_class_id
        able = [host for host in serving if can_serve(host, workload_class, in_force)]
        release_id = in_force.get_active_release_id(class_id)
        anywhere = limits.resolve(in_force.limits.get(class_id, ()), region.pk, release_id, "", 1)
        allowed = {host: in_force.get_configured_limit(host, class_id) for host in able}
        classes[class_id] = ClassSupply(
            workload_class, class_route.route, allowed, approved.get(class_id, []), anywhere.ceiling, history[class_id]
        )
    return RegionSupply(region, serving, in_force, classes)

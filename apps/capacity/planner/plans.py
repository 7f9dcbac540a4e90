"""Build a capacity plan from the request's figures, from a class's approved evidence and fleet, or from both."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from apps.capacity import conditions
from apps.capacity.models import Measurement
from apps.capacity.planner import arithmetic, database_connections, supply
from apps.capacity.planner.arithmetic import CapacityPlan, ExistingHost, PlanInputs, SharedLimit, format_number
from apps.capacity.planner.supply import ClassSupply, RegionSupply
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import EvidenceMissing, Invalid
from apps.core.rendering.formats import pluralize
from apps.core.units import MB
from apps.fleet.limits import EffectiveLimit
from apps.jobspec.base import Model, Name
from apps.policies.models import WorkloadClass

Rate = Annotated[float, Field(ge=0.0001, le=1_000_000)]
Seconds = Annotated[float, Field(ge=0, le=86_400)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Megabytes = Annotated[float, Field(ge=0, le=10_000_000)]
_FIELDS_NEEDING_MEAN = ("slot_memory_mb", "route_max_jobs", "identities", "class_ceiling")


class PlanRequest(Model):
    """Rates are in jobs a second. With `class`, what is left out comes from its evidence and its fleet."""

    peak_rate: Rate
    workload_class: Name | None = Field(None, alias="class")
    region: Name | None = None
    """By default, the class's first."""
    per_host_rate: Rate | None = None
    """Required without `class`."""
    hosts: Count | None = None
    """By default, those that serve the class; without one, as many as are needed."""
    lose_hosts: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    """By default, 1."""
    hosts_per_domain: Count | None = None
    """In the largest failure domain."""
    mean_s: Annotated[float, Field(ge=0.001, le=86_400)] | None = None
    """The mean time for which a job holds its slot, and never its p95."""
    slot_memory_mb: Megabytes | None = None
    """Private to one slot."""
    shared_memory_mb: Megabytes | None = None
    """What a host takes with no job."""
    stages_s: Annotated[list[Seconds], Field(min_length=1, max_length=20)] | None = None
    """The slow case of each stage of becoming ready."""
    provisioning_s: Seconds | None = None
    """Getting a machine, before those stages."""
    route_max_jobs: Count | None = None
    route_max_starts_per_minute: Count | None = None
    identities: Count | None = None
    """Each runs one job at a time."""
    class_ceiling: Count | None = None
    """Jobs at once in the whole fleet, as for a site that serves no more."""
    database_connections: Count | None = None
    """Those that hosts may use."""
    connections_per_host: Count | None = None
    """By default, what a host with one group uses."""
    max_hosts: Count | None = None


@dataclass
class _ClassDefaults:
    """The inputs that come from a class's evidence and its fleet."""

    figures: dict[str, Any] = field(default_factory=dict)
    """Keyed by the field names of PlanRequest."""
    members: list[ExistingHost] = field(default_factory=list)
    stages_s: dict[str, float] = field(default_factory=dict)
    slot_rate: float | None = None
    measurements: list[Measurement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _build_fleet_notes(fleet: RegionSupply, class_supply: ClassSupply) -> Iterator[str]:
    if not class_supply.allowed:
        yield f"No host serves the class {class_supply.workload_class} in {fleet.region} now."
    unmeasured, lowered = set(), set()
    for host, allowed in class_supply.allowed.items():
        measurement, recommendation = class_supply.get_evidence_for(host)
        if measurement.shape != host.shape:
            unmeasured.add(f"Hosts of {host.shape} are unmeasured, and count at their limit of {allowed.per_host}.")
        elif allowed.per_host < recommendation.per_host:
            lowered.add(
                f"On {host.shape} the limit is {allowed.per_host}, below the measured {recommendation.per_host}, "
                "and the rate is cut in proportion."
            )
    yield from sorted(unmeasured | lowered)
    others = (other for other in fleet.classes.values() if other is not class_supply)
    if any(other.allowed.keys() & class_supply.allowed.keys() for other in others):
        yield "Other classes share these hosts, and this plan leaves them nothing."


def _load_class_defaults(request: PlanRequest) -> _ClassDefaults:
    if request.workload_class is None:
        if request.region:
            raise Invalid("Goes with `class`.", "region")
        return _ClassDefaults()
    workload_class = get_by_name(WorkloadClass.objects.all(), request.workload_class, "class")
    fleet = supply.load_supply(supply.get_class_region(workload_class, request.region))
    class_supply = fleet.classes[workload_class.pk]
    if not class_supply.approved:
        message = f"The class {workload_class} has no approved evidence in {fleet.region}."
        raise EvidenceMissing(f"{message} Measure it and approve a limit, or plan without a class.", "class")
    best = class_supply.approved[0]
    limit = best.measurement.requests.get(limit__isnull=False, limit__ended_at=None).limit
    assert limit is not None
    added = EffectiveLimit(limit.per_host, limit.per_group, limit.per_host)
    rates = {name: capacity.limit for name, capacity in class_supply.get_rate_capacities().items()}
    figures = {
        "per_host_rate": best.slot_rate * limit.per_host,
        "hosts": len(class_supply.allowed),
        "mean_s": class_supply.mean_s,
        "slot_memory_mb": best.recommendation.slot_bytes / MB,
        "shared_memory_mb": best.recommendation.rest_bytes / MB,
        "route_max_jobs": class_supply.route.max_jobs,
        "route_max_starts_per_minute": class_supply.route.max_starts_per_minute,
        "identities": None if math.isinf(class_supply.identity_slots) else class_supply.identity_slots,
        "class_ceiling": class_supply.ceiling,
        "database_connections": database_connections.count_available(class_supply.allowed),
        "connections_per_host": max(
            database_connections.count_per_host(fleet, class_supply, host_limit)
            for host_limit in [added, *class_supply.allowed.values()]
        ),
    }
    hosts = list(class_supply.allowed)
    cited = [best.measurement, *(class_supply.get_evidence_for(host).measurement for host in hosts)]
    return _ClassDefaults(
        figures=figures,
        members=[ExistingHost(request.per_host_rate or rates[host.name], host.failure_domain) for host in hosts],
        stages_s=supply.get_readiness_stages_s(fleet.region.pk),
        slot_rate=None if request.mean_s else best.slot_rate,
        measurements=list(dict.fromkeys(cited)),
        notes=list(_build_fleet_notes(fleet, class_supply)),
    )


def _build_shared_limits(values: dict[str, Any], slot_rate: float | None) -> Iterator[SharedLimit]:
    if maximum := values.get("route_max_jobs"):
        yield SharedLimit("route", f"the route's {pluralize(maximum, 'job')} at once", maximum / values["mean_s"])
    if maximum := values.get("route_max_starts_per_minute"):
        yield SharedLimit("route", f"the route's {pluralize(maximum, 'start')} a minute", maximum / 60)
    if maximum := values.get("identities"):
        rate = maximum / values["mean_s"]
        yield SharedLimit("identities", f"the identities, which allow {format_number(maximum)} at once", rate)
    if maximum := values.get("class_ceiling"):
        # If the site is the bottleneck, the whole fleet can do no more than the rate confirmed on one host.
        rate = maximum * slot_rate if slot_rate else maximum / values["mean_s"]
        yield SharedLimit("class", f"the class's fleet-wide ceiling of {pluralize(maximum, 'job')} at once", rate)
    if (maximum := values.get("database_connections")) is not None:
        each = values.get("connections_per_host", database_connections.MIN_PER_HOST)
        free, hosts = pluralize(maximum, "free connection"), maximum // each
        yield SharedLimit("database", f"the database's {free} ({pluralize(hosts, 'host')} at {each} each)", hosts=hosts)
    if maximum := values.get("max_hosts"):
        yield SharedLimit("max_hosts", f"the stated maximum of {pluralize(maximum, 'host')}", hosts=maximum)


def _validate(values: dict[str, Any]) -> None:
    if "per_host_rate" not in values:
        raise Invalid("This field is required, unless `class` is given.", "per_host_rate")
    if values.get("lose_hosts", 0) > values.get("hosts", math.inf):
        raise Invalid(f"Must be at most the number of hosts, which is {values['hosts']}.", "lose_hosts")
    needs = dict.fromkeys(_FIELDS_NEEDING_MEAN, "mean_s")
    needs |= {"shared_memory_mb": "slot_memory_mb", "connections_per_host": "database_connections"}
    for name, needed in needs.items():
        if name in values and needed not in values:
            raise Invalid(f"This field is required with `{name}`.", needed)


def build_plan(request: PlanRequest) -> CapacityPlan:
    defaults = _load_class_defaults(request)
    values = {name: value for name, value in defaults.figures.items() if value is not None}
    values |= request.model_dump(exclude_none=True)
    _validate(values)
    stages_s = {f"stage {number}": seconds for number, seconds in enumerate(request.stages_s or [], 1)}
    provisioning = {"provisioning": request.provisioning_s} if request.provisioning_s else {}
    inputs = PlanInputs(
        peak_rate=request.peak_rate,
        per_host_rate=values["per_host_rate"],
        hosts=values.get("hosts"),
        lose_hosts=values.get("lose_hosts", min(1, values.get("hosts", 1))),
        members=defaults.members,
        hosts_per_domain=request.hosts_per_domain,
        mean_s=values.get("mean_s"),
        slot_memory_mb=values.get("slot_memory_mb"),
        shared_memory_mb=values.get("shared_memory_mb", 0),
        stages_s=provisioning | (stages_s or defaults.stages_s),
        bounds=list(_build_shared_limits(values, defaults.slot_rate)),
    )
    stale = [
        f"{measurement} is stale. {change.message}"
        for measurement in defaults.measurements
        for change in conditions.find_changes(measurement)
    ]
    notes = [*stale, *defaults.notes]
    if defaults.members and values["hosts"] > len(defaults.members) and not request.hosts_per_domain:
        notes.append("Added hosts are taken to be of the measured shape, and outside today's largest failure domain.")
    cited = [measurement.pk for measurement in defaults.measurements]
    plan = arithmetic.compute_plan(inputs)
    return plan.model_copy(update={"measurements": cited, "stale": bool(stale), "notes": notes})

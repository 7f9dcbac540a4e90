"""A plan from typed figures, from a class's approved evidence and the real fleet, or from both."""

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
from apps.fleet.limits import EffectiveLimit
from apps.jobspec.attempt import MB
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
    """What evidence and the fleet say."""

    figures: dict[str, Any] = field(default_factory=dict)
    """By the names of the request's fields."""
    members: list[ExistingHost] = field(default_factory=list)
    stages_s: dict[str, float] = field(default_factory=dict)
    slot_rate: float | None = None
    measurements: list[Measurement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _build_fleet_notes(fleet: RegionSupply, footing: ClassSupply) -> Iterator[str]:
    if not footing.allowed:
        yield f"No host serves the class {footing.workload_class} in {fleet.region} now."
    unmeasured, lowered = set(), set()
    for host, allowed in footing.allowed.items():
        measurement, found = footing.get_evidence_for(host)
        if measurement.shape != host.shape:
            unmeasured.add(f"Hosts of {host.shape} are unmeasured, and count at their limit of {allowed.per_host}.")
        elif allowed.per_host < found.per_host:
            lowered.add(
                f"On {host.shape} the limit is {allowed.per_host}, below the measured {found.per_host}, "
                "and the rate is cut in proportion."
            )
    yield from sorted(unmeasured | lowered)
    if any(it is not footing and it.allowed.keys() & footing.allowed.keys() for it in fleet.classes.values()):
        yield "Other classes share these hosts, and this plan leaves them nothing."


def _load_class_defaults(asked: PlanRequest) -> _ClassDefaults:
    if asked.workload_class is None:
        if asked.region:
            raise Invalid("Goes with `class`.", "region")
        return _ClassDefaults()
    workload_class = get_by_name(WorkloadClass.objects.all(), asked.workload_class, "class")
    fleet = supply.load_supply(supply.get_class_region(workload_class, asked.region))
    footing = fleet.classes[workload_class.pk]
    if not footing.approved:
        message = f"The class {workload_class} has no approved evidence in {fleet.region}."
        raise EvidenceMissing(f"{message} Measure it and approve a limit, or plan without a class.", "class")
    best = footing.approved[0]
    limit = best.measurement.requests.get(limit__isnull=False, limit__ended_at=None).limit
    assert limit is not None
    added = EffectiveLimit(limit.per_host, limit.per_group, limit.per_host)
    rates = {name: offer.most for name, offer in footing.get_rate_capacities().items()}
    figures = {
        "per_host_rate": best.slot_rate * limit.per_host,
        "hosts": len(footing.allowed),
        "mean_s": footing.mean_s,
        "slot_memory_mb": best.found.slot_bytes / MB,
        "shared_memory_mb": best.found.rest_bytes / MB,
        "route_max_jobs": footing.route.max_jobs,
        "route_max_starts_per_minute": footing.route.max_starts_per_minute,
        "identities": None if math.isinf(footing.identity_slots) else footing.identity_slots,
        "class_ceiling": footing.ceiling,
        "database_connections": database_connections.count_available(footing.allowed),
        "connections_per_host": max(
            database_connections.count_per_host(fleet, footing, it) for it in [added, *footing.allowed.values()]
        ),
    }
    return _ClassDefaults(
        figures,
        [ExistingHost(asked.per_host_rate or rates[it.name], it.failure_domain) for it in footing.allowed],
        supply.get_readiness_stages_s(fleet.region.pk),
        None if asked.mean_s else best.slot_rate,
        list(dict.fromkeys([best.measurement, *(footing.get_evidence_for(it).measurement for it in footing.allowed)])),
        list(_build_fleet_notes(fleet, footing)),
    )


def _build_shared_limits(given: dict[str, Any], slot_rate: float | None) -> Iterator[SharedLimit]:
    if most := given.get("route_max_jobs"):
        yield SharedLimit("route", f"the route's {pluralize(most, 'job')} at once", most / given["mean_s"])
    if most := given.get("route_max_starts_per_minute"):
        yield SharedLimit("route", f"the route's {pluralize(most, 'start')} a minute", most / 60)
    if most := given.get("identities"):
        yield SharedLimit(
            "identities", f"the identities, which allow {format_number(most)} at once", most / given["mean_s"]
        )
    if most := given.get("class_ceiling"):
        # Where the site is the bottleneck, what one host was confirmed to hold is all that the fleet will.
        rate = most * slot_rate if slot_rate else most / given["mean_s"]
        yield SharedLimit("class", f"the class's fleet-wide ceiling of {pluralize(most, 'job')} at once", rate)
    if (most := given.get("database_connections")) is not None:
        each = given.get("connections_per_host", database_connections.PER_HOST + database_connections.PER_GROUP)
        what = f"the database's {pluralize(most, 'free connection')} ({pluralize(most // each, 'host')} at {each} each)"
        yield SharedLimit("database", what, hosts=most // each)
    if most := given.get("max_hosts"):
        yield SharedLimit("max_hosts", f"the stated maximum of {pluralize(most, 'host')}", hosts=most)


def _validate(given: dict[str, Any]) -> None:
    if "per_host_rate" not in given:
        raise Invalid("This field is required, unless `class` is given.", "per_host_rate")
    if given.get("lose_hosts", 0) > given.get("hosts", math.inf):
        raise Invalid(f"Must be at most the number of hosts, which is {given['hosts']}.", "lose_hosts")
    needs = dict.fromkeys(_FIELDS_NEEDING_MEAN, "mean_s")
    needs |= {"shared_memory_mb": "slot_memory_mb", "connections_per_host": "database_connections"}
    for name, needed in needs.items():
        if name in given and needed not in given:
            raise Invalid(f"This field is required with `{name}`.", needed)


def build_plan(asked: PlanRequest) -> CapacityPlan:
    known = _load_class_defaults(asked)
    given = {name: it for name, it in known.figures.items() if it is not None} | asked.model_dump(exclude_none=True)
    _validate(given)
    stages_s = {f"stage {at}": it for at, it in enumerate(asked.stages_s or [], 1)} or known.stages_s
    figures = PlanInputs(
        peak_rate=asked.peak_rate,
        per_host_rate=given["per_host_rate"],
        hosts=given.get("hosts"),
        lose_hosts=given.get("lose_hosts", min(1, given.get("hosts", 1))),
        members=known.members,
        hosts_per_domain=asked.hosts_per_domain,
        mean_s=given.get("mean_s"),
        slot_memory_mb=given.get("slot_memory_mb"),
        shared_memory_mb=given.get("shared_memory_mb", 0),
        stages_s=({"provisioning": asked.provisioning_s} if asked.provisioning_s else {}) | stages_s,
        bounds=list(_build_shared_limits(given, known.slot_rate)),
    )
    stale = [f"{it} is stale. {change.message}" for it in known.measurements for change in conditions.find_changes(it)]
    notes = [*stale, *known.notes]
    if known.members and given["hosts"] > len(known.members) and not asked.hosts_per_domain:
        notes.append("Added hosts are taken to be of the measured shape, and outside today's largest failure domain.")
    about = {"measurements": [it.pk for it in known.measurements], "stale": bool(stale), "notes": notes}
    return arithmetic.compute_plan(figures).model_copy(update=about)

"""Recommend how many hosts a region should have now."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Annotated, NamedTuple

from django.db.models import Max
from django.db.models.functions import Now
from pydantic import Field

from apps.capacity.evidence import ReportModel
from apps.capacity.planner import arithmetic, database_connections, demand, host_sharing, peaks, recent_activity, supply
from apps.capacity.planner.arithmetic import format_number, format_roughly, round_off
from apps.capacity.planner.demand import ClassWorkload, Constraint, SlotDemand
from apps.capacity.planner.host_sharing import HostCapacity
from apps.capacity.planner.supply import ClassSupply, RegionSupply
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Invalid
from apps.core.rendering.formats import pluralize
from apps.core.states import Mode
from apps.fleet import eligibility, limits
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Host, HostState
from apps.jobspec.base import Model, Name
from apps.policies.models import Boundary, Region

DEFAULT_RESERVE = 0.2
GUESSED_JOB_S = 5
"""The assumed duration of a job whose class has no evidence and no history."""
_MAX_BACKLOG_CLEAR_S = 300
CONSTRAINT_MESSAGES: dict[Constraint, str] = {
    "pause": "It is paused, and needs no host.",
    "identity": "The rest waits for identities, which no host mends.",
    "route": "The rest waits for its route, which no host mends.",
    "ceiling": "The rest waits for its fleet-wide ceiling, which no host mends.",
}


class ScalingRequest(Model):
    region: Name | None = None
    """Required where there are several."""
    reserve: Annotated[float, Field(ge=0, le=10, strict=False)] = DEFAULT_RESERVE
    """Added to arrivals and peaks, as a share of them."""
    min_hosts: Annotated[int, Field(ge=0, le=1_000_000, strict=False)] = 1
    max_hosts: Annotated[int, Field(ge=1, le=1_000_000, strict=False)] | None = None


class ClassDemand(ReportModel):
    name: str
    arrival_rate: float
    queued: int
    running: int
    peak_rate: float
    """Of a peak that is on, or is within its lead time."""
    mean_s: float
    mean_is_guessed: bool
    """The class has no evidence, and has run no job."""
    slots: float
    """What it could use, with the reserve."""
    held_by: Constraint | None
    """What keeps it from using more, and no host would mend."""

    @property
    def has_work(self) -> bool:
        return bool(self.arrival_rate or self.queued or self.running or self.peak_rate)

    @property
    def queued_in_words(self) -> str:
        return f"{'at least ' if self.queued >= recent_activity.MAX_QUEUED_COUNTED else ''}{self.queued:,}"


class Scaling(ReportModel):
    region: str
    desired_hosts: int
    """Of those that are dedicated to no class, as are the next two."""
    serving_hosts: int
    starting_hosts: int
    dedicated_hosts: dict[str, int]
    """Desired for each class that runs only on hosts of its own."""
    lead_time_s: float
    reasons: list[str]
    """One for each class that has work, and then how they come to `desired_hosts`."""
    classes: list[ClassDemand]


class ClassNeed(NamedTuple):
    supply: ClassSupply
    work: ClassWorkload
    demand: SlotDemand


def compute_needs(fleet: RegionSupply, reserve: float, peak_rates: Mapping[int, float]) -> list[ClassNeed]:
    activity, workloads = recent_activity.get_class_activity(fleet.region.pk, list(fleet.classes)), []
    for class_id, class_supply in fleet.classes.items():
        workload_class, (traffic, elsewhere) = class_supply.workload_class, activity[class_id]
        if workload_class.mode == Mode.DRAINING:
            traffic = {identity: counts._replace(rate=0) for identity, counts in traffic.items()}
        workloads.append(
            ClassWorkload(
                mean_s=class_supply.observed_s or class_supply.mean_s or GUESSED_JOB_S,
                clear_s=min(workload_class.queue_max_age_s / 2, _MAX_BACKLOG_CLEAR_S),
                route=class_supply.route_limits,
                traffic=traffic,
                peak_rate=peak_rates.get(class_id, 0) if workload_class.mode == Mode.SERVING else 0,
                identity_slots=class_supply.identity_slots,
                ceiling=max(0, (class_supply.ceiling or math.inf) - elsewhere),
                is_paused=workload_class.mode == Mode.PAUSED,
            )
        )
    demands = demand.compute_slot_demands(workloads, reserve)
    return [ClassNeed(*fields) for fields in zip(fleet.classes.values(), workloads, demands, strict=True)]


def _build_class_demand(need: ClassNeed) -> ClassDemand:
    traffic = need.work.traffic.values()
    return ClassDemand(
        name=need.supply.workload_class.name,
        arrival_rate=round_off(sum(counts.rate for counts in traffic)),
        queued=sum(counts.queued for counts in traffic),
        running=sum(counts.running for counts in traffic),
        peak_rate=need.work.peak_rate,
        mean_s=round(need.work.mean_s, 3),
        mean_is_guessed=need.supply.mean_s is None,
        slots=round_off(need.demand.slots),
        held_by=need.demand.held_by,
    )


def _format_rough_count(value: float, noun: str) -> str:
    return f"{format_roughly(value)} {noun}{'' if format_roughly(value) == '1' else 's'}"


def _describe_demand(row: ClassDemand) -> str:
    peak = f", a peak of {format_number(row.peak_rate)} jobs/s" if row.peak_rate else ""
    guess = " (a guess)" if row.mean_is_guessed else ""
    return (
        f"{row.name}: {_format_rough_count(row.arrival_rate, 'job')}/s arriving, {row.running:,} running, "
        f"{row.queued_in_words} queued{peak}, at {format_roughly(row.mean_s)} s each{guess}. "
        f"It can use {_format_rough_count(row.slots, 'slot')}. "
        f"{CONSTRAINT_MESSAGES[row.held_by] if row.held_by else ''}"
    ).strip()


def _get_typical_limits(
    fleet: RegionSupply, class_supply: ClassSupply, dedicated_to: int | None
) -> list[EffectiveLimit]:
    """Return the class's limits on hosts like one that would be added: those serving, or else the last to join."""
    workload_class = class_supply.workload_class
    if serving := [limit for host, limit in class_supply.allowed.items() if host.dedicated_to_id == dedicated_to]:
        return serving
    last = Host.objects.filter(region=fleet.region, dedicated_to=dedicated_to).order_by("-joined_at").first()
    if last and eligibility.may_run(last, workload_class):
        return [fleet.in_force.get_configured_limit(last, workload_class.pk)]
    return []


def _count_hosts_needed(fleet: RegionSupply, wanted: list[tuple[ClassSupply, float]], dedicated_to: int | None) -> int:
    loads = []
    for class_supply, slots in wanted:
        # With no host to compare with, ask for one. The next recommendation will know its size.
        alike = _get_typical_limits(fleet, class_supply, dedicated_to) or [limits.build_provisional(math.ceil(slots))]
        capacity = HostCapacity(fmean(limit.per_host for limit in alike), fmean(limit.carried for limit in alike))
        loads.append((slots, capacity))
    return host_sharing.count_hosts_needed(loads)


def _count_hosts_database_allows(
    fleet: RegionSupply, shared: list[Host], wanted: list[tuple[ClassSupply, float]]
) -> int:
    each = [
        database_connections.count_per_host(fleet, class_supply, limit)
        for class_supply, _ in wanted
        for limit in _get_typical_limits(fleet, class_supply, None)
    ]
    return database_connections.count_available(shared) // max(each, default=database_connections.MIN_PER_HOST)


def _get_region(name: str | None) -> Region:
    if name:
        return get_by_name(Region.objects.all(), name, "region")
    if len(regions := list(Region.objects.all()[:2])) != 1:
        raise Invalid("This field is required, since there are several regions.", "region")
    return regions[0]


def recommend_hosts(request: ScalingRequest) -> Scaling:
    if request.max_hosts is not None and request.max_hosts < request.min_hosts:
        raise Invalid("Must be at least `min_hosts`.", "max_hosts")
    fleet = supply.load_supply(_get_region(request.region))
    warm = peaks.get_upcoming().filter(region=fleet.region, warm_from__lte=Now())
    class_needs = compute_needs(fleet, request.reserve, dict(warm.values_list("workload_class").annotate(Max("rate"))))
    classes = [_build_class_demand(need) for need in class_needs]
    reasons = [_describe_demand(row) for row in classes if row.has_work]
    reasons = reasons or ["No class has work, or a peak within reach."]

    dedicated, wanted = {}, []
    for class_supply, _, (slots, _) in class_needs:
        workload_class = class_supply.workload_class
        dedicated_slots = sum(limit.per_host for host, limit in class_supply.allowed.items() if host.dedicated_to_id)
        if workload_class.isolation.boundary == Boundary.HOST:
            count = _count_hosts_needed(fleet, [(class_supply, slots)], workload_class.pk) if slots else 0
            dedicated[workload_class.name] = count
        elif slots > dedicated_slots:
            wanted.append((class_supply, slots - dedicated_slots))
    shared = [host for host in fleet.serving if not host.dedicated_to_id]
    desired = _count_hosts_needed(fleet, wanted, None)
    host_count = pluralize(desired, "host")
    reasons.append(f"With a reserve of {request.reserve:.0%}, the classes' fractions take {host_count}.")
    if desired > (maximum := max(len(shared), _count_hosts_database_allows(fleet, shared, wanted))):
        desired = maximum
        reasons.append(f"The database has connections for no more than {pluralize(maximum, 'host')}.")
    if desired < request.min_hosts:
        desired = request.min_hosts
        reasons.append(f"The minimum is {pluralize(desired, 'host')}.")
    if request.max_hosts is not None and desired > request.max_hosts:
        desired = request.max_hosts
        reasons.append(f"The maximum is {pluralize(desired, 'host')}.")
    starting = Host.objects.filter(region=fleet.region, state=HostState.STARTING, mode=Mode.SERVING, dedicated_to=None)
    return Scaling(
        region=fleet.region.name,
        desired_hosts=desired,
        serving_hosts=len(shared),
        starting_hosts=starting.count(),
        dedicated_hosts=dedicated,
        lead_time_s=arithmetic.compute_lead_time_s(supply.get_readiness_stages_s(fleet.region.pk)),
        reasons=reasons,
        classes=classes,
    )

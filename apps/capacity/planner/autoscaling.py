"""How many hosts a region should have now."""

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
"""For a job of a class that has no evidence and has run none."""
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
    activity, works = recent_activity.get_class_activity(fleet.region.pk, list(fleet.classes)), []
    for class_id, footing in fleet.classes.items():
        own, (traffic, elsewhere) = footing.workload_class, activity[class_id]
        if own.mode == Mode.DRAINING:
            traffic = {identity: it._replace(rate=0) for identity, it in traffic.items()}
        works.append(
            ClassWorkload(
                mean_s=footing.observed_s or footing.mean_s or GUESSED_JOB_S,
                clear_s=min(own.queue_max_age_s / 2, _MAX_BACKLOG_CLEAR_S),
                route=footing.route_limits,
                traffic=traffic,
                peak_rate=peak_rates.get(class_id, 0) if own.mode == Mode.SERVING else 0,
                identity_slots=footing.identity_slots,
                ceiling=max(0, (footing.ceiling or math.inf) - elsewhere),
                is_paused=own.mode == Mode.PAUSED,
            )
        )
    return [
        ClassNeed(*it)
        for it in zip(fleet.classes.values(), works, demand.compute_slot_demands(works, reserve), strict=True)
    ]


def _build_class_demand(need: ClassNeed) -> ClassDemand:
    traffic = need.work.traffic.values()
    return ClassDemand(
        name=need.supply.workload_class.name,
        arrival_rate=round_off(sum(it.rate for it in traffic)),
        queued=sum(it.queued for it in traffic),
        running=sum(it.running for it in traffic),
        peak_rate=need.work.peak_rate,
        mean_s=round(need.work.mean_s, 3),
        mean_is_guessed=need.supply.mean_s is None,
        slots=round_off(need.demand.slots),
        held_by=need.demand.held_by,
    )


def _format_rough_count(value: float, noun: str) -> str:
    return f"{format_roughly(value)} {noun}{'' if format_roughly(value) == '1' else 's'}"


def _describe_demand(it: ClassDemand) -> str:
    peak = f", a peak of {format_number(it.peak_rate)} jobs/s" if it.peak_rate else ""
    guess = " (a guess)" if it.mean_is_guessed else ""
    return (
        f"{it.name}: {_format_rough_count(it.arrival_rate, 'job')}/s arriving, {it.running:,} running, "
        f"{it.queued_in_words} queued{peak}, at {format_roughly(it.mean_s)} s each{guess}. "
        f"It can use {_format_rough_count(it.slots, 'slot')}. {CONSTRAINT_MESSAGES[it.held_by] if it.held_by else ''}"
    ).strip()


def _get_typical_limits(fleet: RegionSupply, footing: ClassSupply, dedicated_to: int | None) -> list[EffectiveLimit]:
    """The class's limits on hosts of the kind that would be added: those that serve, or else the last to join."""
    own = footing.workload_class
    if serving := [it for host, it in footing.allowed.items() if host.dedicated_to_id == dedicated_to]:
        return serving
    last = Host.objects.filter(region=fleet.region, dedicated_to=dedicated_to).order_by("-joined_at").first()
    return [fleet.in_force.get_configured_limit(last, own.pk)] if last and eligibility.may_run(last, own) else []


def _count_hosts_needed(fleet: RegionSupply, wanted: list[tuple[ClassSupply, float]], dedicated_to: int | None) -> int:
    loads = []
    for footing, slots in wanted:
        # With no host to go by, one is asked for, and the next answer knows its size.
        alike = _get_typical_limits(fleet, footing, dedicated_to) or [limits.build_provisional(math.ceil(slots))]
        loads.append((slots, HostCapacity(fmean(it.per_host for it in alike), fmean(it.carried for it in alike))))
    return host_sharing.count_hosts_needed(loads)


def _count_hosts_database_allows(
    fleet: RegionSupply, shared: list[Host], wanted: list[tuple[ClassSupply, float]]
) -> int:
    each = [
        database_connections.count_per_host(fleet, it, own)
        for it, _ in wanted
        for own in _get_typical_limits(fleet, it, None)
    ]
    return database_connections.count_available(shared) // max(
        each, default=database_connections.PER_HOST + database_connections.PER_GROUP
    )


def _get_region(name: str | None) -> Region:
    if name:
        return get_by_name(Region.objects.all(), name, "region")
    if len(regions := list(Region.objects.all()[:2])) != 1:
        raise Invalid("This field is required, since there are several regions.", "region")
    return regions[0]


def recommend_hosts(asked: ScalingRequest) -> Scaling:
    if asked.max_hosts is not None and asked.max_hosts < asked.min_hosts:
        raise Invalid("Must be at least `min_hosts`.", "max_hosts")
    fleet = supply.load_supply(_get_region(asked.region))
    warm = peaks.get_upcoming().filter(region=fleet.region, warm_from__lte=Now())
    found = compute_needs(fleet, asked.reserve, dict(warm.values_list("workload_class").annotate(Max("rate"))))
    classes = [_build_class_demand(it) for it in found]
    reasons = [_describe_demand(it) for it in classes if it.has_work] or ["No class has work, or a peak within reach."]

    dedicated, wanted = {}, []
    for footing, _, (slots, _) in found:
        own = footing.workload_class
        if own.isolation.boundary == Boundary.HOST:
            dedicated[own.name] = _count_hosts_needed(fleet, [(footing, slots)], own.pk) if slots else 0
        elif (rest := slots - sum(it.per_host for host, it in footing.allowed.items() if host.dedicated_to_id)) > 0:
            wanted.append((footing, rest))
    shared = [it for it in fleet.serving if not it.dedicated_to_id]
    desired = _count_hosts_needed(fleet, wanted, None)
    reasons.append(f"With a reserve of {asked.reserve:.0%}, the classes' fractions take {pluralize(desired, 'host')}.")
    if desired > (most := max(len(shared), _count_hosts_database_allows(fleet, shared, wanted))):
        desired = most
        reasons.append(f"The database has connections for no more than {pluralize(most, 'host')}.")
    if desired < asked.min_hosts:
        desired = asked.min_hosts
        reasons.append(f"The minimum is {pluralize(desired, 'host')}.")
    if asked.max_hosts is not None and desired > asked.max_hosts:
        desired = asked.max_hosts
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

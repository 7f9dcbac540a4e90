"""Compute a capacity plan from numbers, without the database."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from apps.capacity.evidence import ReportModel
from apps.core.rendering.formats import pluralize

Verdict = Literal["short", "no reserve", "reserve"]
CeilingName = Literal["route", "identities", "class", "database", "max_hosts"]

MIN_RESERVE_RATIO = 1.05
ESTIMATE = (
    "Multiplying one host's rate by a number of hosts is an estimate: "
    "what they share can give way sooner. Confirm it under load."
)
_MORE_HOSTS_THAN_ANY_PLAN = 10**18


def round_off(value: float) -> float:
    """Round away floating-point error, by which three hosts of 0.7 would fall short of 2.1."""
    return float(f"{value:.12g}")


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def format_roughly(value: float) -> str:
    """Format an observed value with about two significant digits, since more would be noise."""
    if 0 < value < 0.1:
        return "under 0.1"
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def compute_headroom(rate: float, peak_rate: float) -> float:
    return round_off(rate / round_off(peak_rate))


def get_verdict(ratio: float) -> Verdict:
    return "short" if ratio < 1 else "no reserve" if ratio < MIN_RESERVE_RATIO else "reserve"


def get_slowest_stages(measured: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the longest time that each stage took on any host."""
    names = dict.fromkeys(name for stages in measured for name in stages)
    return {name: max(stages.get(name, 0) for stages in measured) for name in names}


def compute_lead_time_s(stages_s: Mapping[str, float]) -> float:
    return round_off(sum(stages_s.values()))


class ExistingHost(NamedTuple):
    rate: float
    domain: str


class SharedLimit(NamedTuple):
    """A limit that all hosts share, expressed as either a rate or a number of hosts."""

    name: CeilingName
    what: str
    rate: float | None = None
    hosts: int | None = None


@dataclass(frozen=True)
class PlanInputs:
    peak_rate: float
    per_host_rate: float
    """The rate of each host that is not in `members`."""
    lose_hosts: int
    hosts: int | None = None
    """None means as many as are needed."""
    members: Sequence[ExistingHost] = ()
    hosts_per_domain: int | None = None
    mean_s: float | None = None
    slot_memory_mb: float | None = None
    shared_memory_mb: float = 0
    stages_s: Mapping[str, float] = field(default_factory=dict)
    bounds: Sequence[SharedLimit] = ()


class SharedCeiling(ReportModel):
    name: CeilingName
    what: str
    rate: float
    """The highest peak that it allows. For a ceiling on hosts, what that many leave after the loss."""
    below_peak: bool


class DomainLoss(ReportModel):
    name: str
    hosts: int
    surviving_rate: float
    headroom_ratio: float
    verdict: Verdict


class CapacityPlan(ReportModel):
    """Rates are in jobs a second."""

    verdict: Verdict
    summary: str
    estimate: str = ESTIMATE
    peak_rate: float
    per_host_rate: float
    hosts: int
    lose_hosts: int
    nominal_rate: float
    """Of all the hosts, with no loss and no ceiling."""
    surviving_rate: float
    """After losing the fastest `lose_hosts`, and within every shared ceiling."""
    headroom_ratio: float
    """`surviving_rate` over `peak_rate`."""
    hosts_for_peak: int
    """If none is lost."""
    hosts_needed: int
    """To hold the peak after the loss, if the ceilings allow it."""
    largest_domain: DomainLoss | None
    """What the loss of the largest failure domain leaves, in place of `lose_hosts`."""
    ceilings: list[SharedCeiling]
    """The lowest first."""
    first_ceiling: CeilingName | None
    mean_s: float | None
    busy_slots: float | None
    """At the peak: its rate times the mean time."""
    memory_mb: float | None
    """At the peak, on all the surviving hosts."""
    memory_per_host_mb: float | None
    """Private memory for each of its busy slots, and shared memory once."""
    stages_s: dict[str, float]
    lead_time_s: float | None
    measurements: list[int] = []
    """The approved evidence that it rests on."""
    stale: bool = False
    notes: list[str] = []


def _get_fastest_hosts(inputs: PlanInputs, hosts: int) -> list[ExistingHost]:
    return sorted(inputs.members, reverse=True)[:hosts]


def compute_fleet_rate(inputs: PlanInputs, hosts: int, lost: int) -> float:
    """Return the total rate of `hosts` hosts, without the fastest `lost`."""
    kept = _get_fastest_hosts(inputs, hosts)
    # Hosts are counted in tiers and never listed, since a plan may need millions.
    tiers = [(inputs.per_host_rate, hosts - len(kept)), *((member.rate, 1) for member in kept)]
    total = 0.0
    for rate, count in sorted(tiers, reverse=True):
        total += rate * max(0, count - lost)
        lost = max(0, lost - count)
    return round_off(total)


def _count_hosts_needed(inputs: PlanInputs, lost: int) -> int:
    sizes = range(_MORE_HOSTS_THAN_ANY_PLAN)
    return bisect_left(sizes, round_off(inputs.peak_rate), key=lambda hosts: compute_fleet_rate(inputs, hosts, lost))


def _compute_domain_loss(inputs: PlanInputs, hosts: int, max_rate: float) -> DomainLoss | None:
    if inputs.hosts_per_domain:
        name, lost = "the largest failure domain", min(hosts, inputs.hosts_per_domain)
        left = compute_fleet_rate(inputs, hosts, lost)
    elif kept := _get_fastest_hosts(inputs, hosts):
        domains = defaultdict(list)
        for member in kept:
            domains[member.domain].append(member.rate)
        name = max(domains, key=lambda domain: sum(domains[domain]))
        lost = len(domains.pop(name))
        left = round_off(sum(map(sum, domains.values())) + (hosts - len(kept)) * inputs.per_host_rate)
    else:
        return None
    left = min(left, max_rate)
    ratio = compute_headroom(left, inputs.peak_rate)
    return DomainLoss(name=name, hosts=lost, surviving_rate=left, headroom_ratio=ratio, verdict=get_verdict(ratio))


def _build_ceiling(inputs: PlanInputs, bound: SharedLimit) -> SharedCeiling:
    hosts, lost = bound.hosts or 0, inputs.lose_hosts
    rate = compute_fleet_rate(inputs, hosts, lost) if bound.rate is None else round_off(bound.rate)
    return SharedCeiling(name=bound.name, what=bound.what, rate=rate, below_peak=rate < round_off(inputs.peak_rate))


def _summarise(inputs: PlanInputs, hosts: int, left: float, needed: int, first: SharedCeiling | None) -> str:
    fleet, lost, ratio = pluralize(hosts, "host"), inputs.lose_hosts, compute_headroom(left, inputs.peak_rate)
    text = f"Losing {lost} of {fleet} leaves" if lost else f"With {fleet} and no loss there are"
    multiple = f"{format_number(round(ratio, 2))} times"
    relation = {"short": "short of", "no reserve": "no reserve over", "reserve": multiple}[get_verdict(ratio)]
    text += f" {format_number(left)} jobs/s: {relation} the peak of {format_number(inputs.peak_rate)}."
    if first and first.below_peak:
        return f"{text} More hosts do not help, because of {first.what}."
    text += f" The peak needs {pluralize(needed, 'host')}{', with that loss' if lost else ''}."
    return f"{text} The first shared ceiling is {first.what}, at {format_number(first.rate)} jobs/s." if first else text


def compute_plan(inputs: PlanInputs) -> CapacityPlan:
    lost, needed = inputs.lose_hosts, _count_hosts_needed(inputs, inputs.lose_hosts)
    hosts = needed if inputs.hosts is None else inputs.hosts
    ceilings = sorted((_build_ceiling(inputs, bound) for bound in inputs.bounds), key=lambda ceiling: ceiling.rate)
    first = ceilings[0] if ceilings else None
    max_rate = first.rate if first else math.inf
    left = min(compute_fleet_rate(inputs, hosts, lost), max_rate)
    ratio = compute_headroom(left, inputs.peak_rate)
    # Little's law, which holds for the mean time and not for a percentile.
    slots = round_off(inputs.peak_rate * inputs.mean_s) if inputs.mean_s else None
    memory, survivors = None, max(1, hosts - lost)
    if slots is not None and inputs.slot_memory_mb is not None:
        memory = round_off(slots * inputs.slot_memory_mb + survivors * inputs.shared_memory_mb)
    summary, domain = _summarise(inputs, hosts, left, needed, first), _compute_domain_loss(inputs, hosts, max_rate)
    if domain and domain.verdict == "short" and ratio >= 1:
        summary += f" Losing {domain.name} would leave it short, at {format_number(domain.surviving_rate)} jobs/s."
    return CapacityPlan(
        verdict=get_verdict(ratio),
        summary=summary,
        peak_rate=inputs.peak_rate,
        per_host_rate=round_off(inputs.per_host_rate),
        hosts=hosts,
        lose_hosts=lost,
        nominal_rate=compute_fleet_rate(inputs, hosts, 0),
        surviving_rate=left,
        headroom_ratio=ratio,
        hosts_for_peak=_count_hosts_needed(inputs, 0),
        hosts_needed=needed,
        largest_domain=domain,
        ceilings=ceilings,
        first_ceiling=first.name if first else None,
        mean_s=inputs.mean_s,
        busy_slots=slots,
        memory_mb=memory,
        memory_per_host_mb=None if memory is None else round_off(memory / survivors),
        stages_s=dict(inputs.stages_s),
        lead_time_s=compute_lead_time_s(inputs.stages_s) if inputs.stages_s else None,
    )

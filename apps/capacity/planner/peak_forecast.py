"""Whether the hosts that serve now will hold a scheduled peak."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from apps.capacity.evidence import ReportModel
from apps.capacity.planner import arithmetic, host_sharing
from apps.capacity.planner.arithmetic import Verdict, format_number, round_off
from apps.capacity.planner.host_sharing import ClassLoad
from apps.capacity.planner.supply import ClassSupply, RegionSupply
from apps.core.states import Mode
from apps.fleet.models import LimitBasis, Peak

Limiter = Literal["hosts", "route", "identities", "class"]
_LIMITER_PHRASES: dict[Limiter, str] = {
    "hosts": "The hosts have room for",
    "route": "The route allows",
    "identities": "The identities allow",
    "class": "The class's fleet-wide ceiling allows",
}


class PeakOutlook(ReportModel):
    holds: bool | None
    """Null while the time of a job is unknown."""
    verdict: Verdict | Literal["unknown"]
    summary: str
    available_rate: float | None = None
    """What is left for the class at the tightest moment, beside other classes' peaks."""
    headroom_ratio: float | None = None
    limited_by: Limiter | None = None
    holds_without_a_host: bool | None = None
    """After the loss of its fastest host."""
    shares_with: list[str] = []
    """The classes whose peaks overlap it, on its hosts or its route."""


def _get_rate_ceilings(footing: ClassSupply, rivals: Sequence[tuple[ClassSupply, float]] = ()) -> dict[Limiter, float]:
    route, mean_s = footing.route_limits, footing.mean_s or math.inf
    beside = [(rate, it.mean_s or 0) for it, rate in rivals if it.route == footing.route]
    by_jobs = (route.max_jobs - sum(rate * its_s for rate, its_s in beside)) / mean_s
    return {
        "route": max(0, min(by_jobs, route.starts_per_s - sum(rate for rate, _ in beside))),
        "identities": footing.identity_slots / mean_s,
        "class": (footing.ceiling or math.inf) * footing.slot_rate(),
    }


def _competes(one: ClassSupply, other: ClassSupply) -> bool:
    return bool(one.allowed.keys() & other.allowed.keys()) or (one.route == other.route and one.route.has_ceiling)


def _get_competing_rates(peak: Peak, others: Sequence[Peak]) -> Iterator[dict[int, float]]:
    """The other classes' rates, each time that they rise. A peak's rate is all of its class's, so two do not add up."""
    for moment in {peak.starts_at, *(max(it.starts_at, peak.starts_at) for it in others)}:
        on = sorted((it for it in others if it.starts_at <= moment < it.ends_at), key=lambda it: it.rate)
        yield {it.workload_class_id: it.rate for it in on}


def _compute_available_rate(
    fleet: RegionSupply, own: ClassSupply, rates: dict[int, float], without: str
) -> tuple[float, Limiter]:
    rivals = [
        (fleet.classes[it], min(rate, *_get_rate_ceilings(fleet.classes[it]).values())) for it, rate in rates.items()
    ]
    loads = [ClassLoad(rate, it.get_rate_capacities()).without(without) for it, rate in rivals]
    found: dict[Limiter, float] = {
        "hosts": host_sharing.compute_spare_capacity(
            ClassLoad(0, own.get_rate_capacities()).without(without).capacities, loads
        )
    }
    found |= _get_rate_ceilings(own, rivals)
    limiter = min(found, key=found.__getitem__)
    return round_off(found[limiter]), limiter


def _describe_basis(fleet: RegionSupply, own: ClassSupply) -> str:
    if not own.approved:
        return " The class has no approved evidence, so this rests on its provisional limit and observed times."
    is_stale = any(it.basis == LimitBasis.STALE for it in fleet.in_force.limits.get(own.workload_class.pk, ()))
    return " The class's evidence is stale." if is_stale else ""


def forecast_peak(fleet: RegionSupply, peak: Peak, scheduled: Sequence[Peak], *, without: str = "") -> PeakOutlook:
    """`scheduled` are the region's peaks, and `without` is the name of a host to leave out."""
    if (own := fleet.classes.get(peak.workload_class_id)) is None:
        return PeakOutlook(holds=False, verdict="short", summary=f"The class has no route in {fleet.region} now.")
    rivals = {class_id: it for class_id, it in fleet.classes.items() if it is not own and _competes(own, it)}
    others = [
        it
        for it in scheduled
        if it.workload_class_id in rivals and it.starts_at < peak.ends_at and peak.starts_at < it.ends_at
    ]
    beside = [it for class_id, it in rivals.items() if any(other.workload_class_id == class_id for other in others)]
    names = [it.workload_class.name for it in beside]
    if unknown := [it.workload_class.name for it in [own, *beside] if it.mean_s is None]:
        summary = f"The class {unknown[0]} has no approved evidence and has run no job. Measure it."
        return PeakOutlook(holds=None, verdict="unknown", summary=summary, shares_with=names)

    moments = [dict(it) for it in {frozenset(rates.items()) for rates in _get_competing_rates(peak, others)}]
    rate, limiter = min(_compute_available_rate(fleet, own, it, without) for it in moments)
    offers = own.get_rate_capacities()
    fastest = max(offers, key=offers.__getitem__, default="")
    survives = (
        None
        if without
        else min(_compute_available_rate(fleet, own, it, fastest) for it in moments)[0] >= round_off(peak.rate)
    )
    ratio = arithmetic.compute_headroom(rate, peak.rate)
    summary = f"{_LIMITER_PHRASES[limiter]} about {format_number(rate)} jobs/s"
    summary += f" beside the peaks of {', '.join(names)}" if names else ""
    summary += f", against {format_number(peak.rate)}."
    summary += " It would not survive the loss of a host." if ratio >= 1 and survives is False else ""
    if (mode := own.workload_class.mode) != Mode.SERVING:
        summary += f" The class is {mode}, and takes no job until it is resumed."
    return PeakOutlook(
        holds=ratio >= 1,
        verdict=arithmetic.get_verdict(ratio),
        summary=summary + _describe_basis(fleet, own),
        available_rate=rate,
        headroom_ratio=ratio,
        limited_by=limiter,
        holds_without_a_host=survives,
        shares_with=names,
    )

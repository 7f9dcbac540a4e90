"""Forecast whether the hosts that are serving now can handle a scheduled peak."""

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


def _get_rate_ceilings(
    class_supply: ClassSupply, rivals: Sequence[tuple[ClassSupply, float]] = ()
) -> dict[Limiter, float]:
    route, mean_s = class_supply.route_limits, class_supply.mean_s or math.inf
    beside = [(rate, rival.mean_s or 0) for rival, rate in rivals if rival.route == class_supply.route]
    by_jobs = (route.max_jobs - sum(rate * rival_mean_s for rate, rival_mean_s in beside)) / mean_s
    return {
        "route": max(0, min(by_jobs, route.starts_per_s - sum(rate for rate, _ in beside))),
        "identities": class_supply.identity_slots / mean_s,
        "class": (class_supply.ceiling or math.inf) * class_supply.slot_rate(),
    }


def _competes(one: ClassSupply, other: ClassSupply) -> bool:
    shares_route = one.route == other.route and one.route.has_ceiling
    return one is not other and (shares_route or bool(one.allowed.keys() & other.allowed.keys()))


def _get_competing_rates(peak: Peak, others: Sequence[Peak]) -> Iterator[dict[int, float]]:
    """Yield the other classes' rates at each time that one rises during the peak."""
    for moment in {peak.starts_at, *(max(other.starts_at, peak.starts_at) for other in others)}:
        active = [other for other in others if other.starts_at <= moment < other.ends_at]
        # A peak's rate is its class's total, so of two peaks of one class only the higher counts.
        yield {other.workload_class_id: other.rate for other in sorted(active, key=lambda other: other.rate)}


def _compute_available_rate(
    fleet: RegionSupply, class_supply: ClassSupply, rates: dict[int, float], without: str
) -> tuple[float, Limiter]:
    offered = [(fleet.classes[class_id], rate) for class_id, rate in rates.items()]
    rivals = [(rival, min(rate, *_get_rate_ceilings(rival).values())) for rival, rate in offered]
    loads = [ClassLoad(rate, rival.get_rate_capacities()).without(without) for rival, rate in rivals]
    capacities = {name: capacity for name, capacity in class_supply.get_rate_capacities().items() if name != without}
    rates_by_limiter: dict[Limiter, float] = {"hosts": host_sharing.compute_spare_capacity(capacities, loads)}
    rates_by_limiter |= _get_rate_ceilings(class_supply, rivals)
    limiter = min(rates_by_limiter, key=rates_by_limiter.__getitem__)
    return round_off(rates_by_limiter[limiter]), limiter


def _describe_basis(fleet: RegionSupply, class_supply: ClassSupply) -> str:
    if not class_supply.approved:
        return " The class has no approved evidence, so this rests on its provisional limit and observed times."
    limits = fleet.in_force.limits.get(class_supply.workload_class.pk, ())
    return " The class's evidence is stale." if any(limit.basis == LimitBasis.STALE for limit in limits) else ""


def forecast_peak(fleet: RegionSupply, peak: Peak, scheduled: Sequence[Peak], *, without: str = "") -> PeakOutlook:
    """Return the peak's outlook. `scheduled` is the region's peaks, and `without` names a host to leave out."""
    if (class_supply := fleet.classes.get(peak.workload_class_id)) is None:
        return PeakOutlook(holds=False, verdict="short", summary=f"The class has no route in {fleet.region} now.")
    rivals = {pk: rival for pk, rival in fleet.classes.items() if _competes(class_supply, rival)}
    overlapping = [other for other in scheduled if other.starts_at < peak.ends_at and peak.starts_at < other.ends_at]
    others = [other for other in overlapping if other.workload_class_id in rivals]
    beside = [rival for pk, rival in rivals.items() if any(other.workload_class_id == pk for other in others)]
    names = [rival.workload_class.name for rival in beside]
    if unknown := [involved.workload_class.name for involved in [class_supply, *beside] if involved.mean_s is None]:
        summary = f"The class {unknown[0]} has no approved evidence and has run no job. Measure it."
        return PeakOutlook(holds=None, verdict="unknown", summary=summary, shares_with=names)

    moments = [dict(pairs) for pairs in {frozenset(rates.items()) for rates in _get_competing_rates(peak, others)}]
    rate, limiter = min(_compute_available_rate(fleet, class_supply, rates, without) for rates in moments)
    survives = None
    if not without:
        capacities = class_supply.get_rate_capacities()
        fastest = max(capacities, key=capacities.__getitem__, default="")
        surviving_rate, _ = min(_compute_available_rate(fleet, class_supply, rates, fastest) for rates in moments)
        survives = surviving_rate >= round_off(peak.rate)
    ratio = arithmetic.compute_headroom(rate, peak.rate)
    summary = f"{_LIMITER_PHRASES[limiter]} about {format_number(rate)} jobs/s"
    summary += f" beside the peaks of {', '.join(names)}" if names else ""
    summary += f", against {format_number(peak.rate)}."
    summary += " It would not survive the loss of a host." if ratio >= 1 and survives is False else ""
    if (mode := class_supply.workload_class.mode) != Mode.SERVING:
        summary += f" The class is {mode}, and takes no job until it is resumed."
    return PeakOutlook(
        holds=ratio >= 1,
        verdict=arithmetic.get_verdict(ratio),
        summary=summary + _describe_basis(fleet, class_supply),
        available_rate=rate,
        headroom_ratio=ratio,
        limited_by=limiter,
        holds_without_a_host=survives,
        shares_with=names,
    )

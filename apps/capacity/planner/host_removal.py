"""Decide whether a host can be removed now. Each host is assessed as if it were the only one to be removed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Literal

from django.db.models import Q
from django.db.models.functions import Now

from apps.capacity.evidence import ReportModel
from apps.capacity.planner import autoscaling, host_sharing, peak_forecast, peaks, supply
from apps.capacity.planner.arithmetic import format_number, round_off
from apps.capacity.planner.autoscaling import ClassNeed
from apps.capacity.planner.host_sharing import ClassLoad
from apps.capacity.planner.supply import RegionSupply
from apps.core.rendering.formats import pluralize
from apps.core.states import Mode
from apps.fleet import eligibility, hosts
from apps.fleet.models import Host, Peak
from apps.jobs.lifecycle import leases
from apps.policies.models import Region

NEAR_PEAK_WINDOW = timedelta(hours=1)
"""A peak that starts warming within this time blocks the removal of hosts that it needs. A later peak does not."""


class RemovalObstacle(ReportModel):
    code: Literal["last_host", "demand", "peak", "canary", "reserved", "running_jobs"]
    message: str
    first: str
    """What to do about it."""


class HostRemoval(ReportModel):
    host: str
    safe: bool
    first: str
    """What to do next."""
    obstacles: list[RemovalObstacle]
    """In the order in which to deal with them."""


def _find_capacity_obstacles(
    fleet: RegionSupply, host: Host, needs: Sequence[ClassNeed], near: Sequence[Peak]
) -> Iterator[RemovalObstacle]:
    add = f"Add a host in {fleet.region}, and wait until it is ready."
    loads = {
        need.supply.workload_class: ClassLoad(need.demand.slots, need.supply.get_slot_capacities()).without(host.name)
        for need in needs
    }
    served = [
        workload_class
        for workload_class in loads
        if eligibility.may_run(host, workload_class) and supply.holds_release(host, workload_class.pk, fleet.in_force)
    ]
    if alone := [
        workload_class.name
        for workload_class in served
        if not loads[workload_class].capacities.keys() - _get_reserved_host_names(fleet)
    ]:
        message = f"No other host is there to run the jobs of {', '.join(alone)}."
        yield RemovalObstacle(code="last_host", message=message, first=add)
    served = [workload_class for workload_class in served if workload_class.name not in alone]
    for served_class in (candidate for candidate in served if loads[candidate].amount):
        left = host_sharing.compute_spare_capacity(
            loads[served_class].capacities, (load for other, load in loads.items() if other != served_class)
        )
        if left < round_off(loads[served_class].amount):
            needed = format_number(loads[served_class].amount)
            message = f"The class {served_class} needs {needed} slots, and would have {format_number(left)}."
            yield RemovalObstacle(code="demand", message=message, first=f"{add} Or wait until demand falls.")
    for peak in (candidate for candidate in near if vars(candidate)["is_near"] and candidate.workload_class in served):
        after = peak_forecast.forecast_peak(fleet, peak, near, without=host.name)
        if after.holds is None or (not after.holds and _peak_needs_host(fleet, host, peak, near, after.available_rate)):
            message = f"{peak}, of {peak.workload_class}, may not be held without it. {after.summary}"
            yield RemovalObstacle(code="peak", message=message, first=f"{add} Or wait until the peak has ended.")


def _peak_needs_host(
    fleet: RegionSupply, host: Host, peak: Peak, near: Sequence[Peak], rate_without: float | None
) -> bool:
    """Return false if the peak's available rate is the same without the host, as when its route is the limit."""
    return host not in fleet.serving or peak_forecast.forecast_peak(fleet, peak, near).available_rate != rate_without


def _get_reserved_host_names(fleet: RegionSupply) -> set[str]:
    return {host.name for host in fleet.serving if host.pk in fleet.in_force.reservations}


def _find_work_obstacles(fleet: RegionSupply, host: Host, running: int) -> Iterator[RemovalObstacle]:
    for class_id, (_, canary_hosts) in fleet.in_force.canaries.items():
        if host.pk in canary_hosts and class_id in fleet.classes:
            message = f"It runs a canary of the class {fleet.classes[class_id].workload_class}."
            yield RemovalObstacle(code="canary", message=message, first="Promote the canary, or roll it back.")
    if reserved := fleet.in_force.reservations.get(host.pk):
        message = f"It is reserved for {reserved.purpose}."
        yield RemovalObstacle(code="reserved", message=message, first="Wait until that has ended, or cancel it.")
    if running:
        first = "Drain it, and wait for its jobs to end." if host.mode == Mode.SERVING else "Wait for its jobs to end."
        yield RemovalObstacle(code="running_jobs", message=f"It is running {pluralize(running, 'job')}.", first=first)


def assess_removal(region: Region, candidates: Sequence[Host]) -> list[HostRemoval]:
    fleet = supply.load_supply(region)
    needs = autoscaling.compute_needs(fleet, autoscaling.DEFAULT_RESERVE, {})
    scheduled = peaks.get_upcoming().filter(region=region).select_related("workload_class")
    near = list(scheduled.annotate(is_near=Q(warm_from__lte=Now() + NEAR_PEAK_WINDOW)).order_by("starts_at"))
    # Fenced leases do not count: their jobs have moved on, even if a lost host never released the slots.
    held = leases.holding_slots().filter(ended_at=None, group__host__in=candidates)
    running = Counter(held.values_list("group__host", flat=True))
    # A paused or draining host counts as capacity, since it can be resumed.
    usable = {
        host.pk: host
        for host in hosts.live().filter(region=region).exclude(mode=Mode.RETIRED).prefetch_related("releases")
    }
    assessments = []
    for host in candidates:
        obstacles = list(_find_capacity_obstacles(fleet, usable[host.pk], needs, near)) if host.pk in usable else []
        obstacles += _find_work_obstacles(fleet, host, running[host.pk])
        ready = "Remove it." if host.mode == Mode.RETIRED else "Retire it, so that it takes no job, and remove it."
        first = obstacles[0].first if obstacles else ready
        assessments.append(HostRemoval(host=host.name, safe=not obstacles, first=first, obstacles=obstacles))
    return assessments

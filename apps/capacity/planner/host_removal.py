"""Whether a host can go now without loss. Each is judged as if it were the only one to go."""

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
"""A peak that hosts warm for within this time keeps those that it needs. For a later one, a host can be added again."""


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
        it.supply.workload_class: ClassLoad(it.demand.slots, it.supply.get_slot_capacities()).without(host.name)
        for it in needs
    }
    served = [it for it in loads if eligibility.may_run(host, it) and supply.holds_release(host, it.pk, fleet.in_force)]
    if alone := [it.name for it in served if not loads[it].capacities.keys() - _get_reserved_host_names(fleet)]:
        message = f"No other host is there to run the jobs of {', '.join(alone)}."
        yield RemovalObstacle(code="last_host", message=message, first=add)
    served = [it for it in served if it.name not in alone]
    for own in (it for it in served if loads[it].amount):
        left = host_sharing.compute_spare_capacity(
            loads[own].capacities, (it for other, it in loads.items() if other != own)
        )
        if left < round_off(loads[own].amount):
            message = (
                f"The class {own} needs {format_number(loads[own].amount)} slots, and would have {format_number(left)}."
            )
            yield RemovalObstacle(code="demand", message=message, first=f"{add} Or wait until demand falls.")
    for peak in (it for it in near if vars(it)["is_near"] and it.workload_class in served):
        after = peak_forecast.forecast_peak(fleet, peak, near, without=host.name)
        if after.holds is None or (not after.holds and _peak_needs_host(fleet, host, peak, near, after.available_rate)):
            message = f"{peak}, of {peak.workload_class}, may not be held without it. {after.summary}"
            yield RemovalObstacle(code="peak", message=message, first=f"{add} Or wait until the peak has ended.")


def _peak_needs_host(
    fleet: RegionSupply, host: Host, peak: Peak, near: Sequence[Peak], rate_without: float | None
) -> bool:
    """A peak that its route holds back is no worse off for the loss of a host that it cannot use."""
    return host not in fleet.serving or peak_forecast.forecast_peak(fleet, peak, near).available_rate != rate_without


def _get_reserved_host_names(fleet: RegionSupply) -> set[str]:
    return {it.name for it in fleet.serving if it.pk in fleet.in_force.reservations}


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


def assess_removal(region: Region, asked: Sequence[Host]) -> list[HostRemoval]:
    fleet = supply.load_supply(region)
    needs = autoscaling.compute_needs(fleet, autoscaling.DEFAULT_RESERVE, {})
    scheduled = peaks.get_upcoming().filter(region=region).select_related("workload_class")
    near = list(scheduled.annotate(is_near=Q(warm_from__lte=Now() + NEAR_PEAK_WINDOW)).order_by("starts_at"))
    # A fenced job has gone elsewhere, so a lost host is not kept for the slots that it never gave back.
    held = leases.holding_slots().filter(ended_at=None, group__host__in=asked)
    running = Counter(held.values_list("group__host", flat=True))
    # A paused or draining host counts: it can be resumed, and one that has been removed cannot.
    of_use = {
        it.pk: it for it in hosts.live().filter(region=region).exclude(mode=Mode.RETIRED).prefetch_related("releases")
    }
    found = []
    for host in asked:
        obstacles = list(_find_capacity_obstacles(fleet, of_use[host.pk], needs, near)) if host.pk in of_use else []
        obstacles += _find_work_obstacles(fleet, host, running[host.pk])
        ready = "Remove it." if host.mode == Mode.RETIRED else "Retire it, so that it takes no job, and remove it."
        first = obstacles[0].first if obstacles else ready
        found.append(HostRemoval(host=host.name, safe=not obstacles, first=first, obstacles=obstacles))
    return found

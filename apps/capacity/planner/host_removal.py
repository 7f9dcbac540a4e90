"""Decide whether a host can be removed now. Each host is assessed as if it were the only one to be removed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Literal

from apps.capacity.evidence import ReportModel
from apps.capacity.planner import autoscaling, host_sharing, peaks, supply
from apps.capacity.planner.arithmetic import format_number, round_off
from apps.capacity.planner.autoscaling import ClassNeed
from apps.capacity.planner.host_sharing import ClassLoad
from apps.capacity.planner.peak_forecast import forecast_peak
from apps.capacity.planner.supply import RegionSupply
from apps.core.db import clock
from apps.core.rendering.formats import pluralize
from apps.core.states import Mode
from apps.fleet import hosts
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
    fleet: RegionSupply, host: Host, needs: Sequence[ClassNeed], scheduled: Sequence[Peak], near_until: datetime
) -> Iterator[RemovalObstacle]:
    add = f"Add a host in {fleet.region}, and wait until it is ready."
    reserved = {other.name for other in fleet.serving if other.pk in fleet.in_force.reservations}
    loads = {
        class_supply.workload_class: ClassLoad(demand.slots, class_supply.get_slot_capacities()).without(host.name)
        for class_supply, _, demand in needs
    }
    served = [workload_class for workload_class in loads if supply.can_serve(host, workload_class, fleet.in_force)]
    shared = [workload_class for workload_class in served if loads[workload_class].capacities.keys() - reserved]
    if alone := [workload_class.name for workload_class in served if workload_class not in shared]:
        message = f"No other host is there to run the jobs of {', '.join(alone)}."
        yield RemovalObstacle(code="last_host", message=message, first=add)
    for workload_class in shared:
        needed, capacities = loads[workload_class]
        rivals = (load for other, load in loads.items() if other != workload_class)
        if needed and (left := host_sharing.compute_spare_capacity(capacities, rivals)) < round_off(needed):
            shortfall = f"needs {format_number(needed)} slots, and would have {format_number(left)}"
            message = f"The class {workload_class} {shortfall}."
            yield RemovalObstacle(code="demand", message=message, first=f"{add} Or wait until demand falls.")
    for peak in scheduled:
        if peak.warm_from > near_until or peak.workload_class not in shared:
            continue
        after = forecast_peak(fleet, peak, scheduled, without=host.name)
        if after.holds is None or (not after.holds and _needs_host(fleet, host, peak, scheduled, after.available_rate)):
            message = f"{peak}, of {peak.workload_class}, may not be held without it. {after.summary}"
            yield RemovalObstacle(code="peak", message=message, first=f"{add} Or wait until the peak has ended.")


def _needs_host(fleet: RegionSupply, host: Host, peak: Peak, scheduled: Sequence[Peak], rate: float | None) -> bool:
    """Return false if `rate`, available without the host, is the same with it, as when the route is the limit."""
    return host not in fleet.serving or forecast_peak(fleet, peak, scheduled).available_rate != rate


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
    scheduled = list(peaks.get_upcoming().filter(region=region).select_related("workload_class").order_by("starts_at"))
    near_until = clock.now() + NEAR_PEAK_WINDOW
    # Fenced leases do not count: their jobs have moved on, even if a lost host never released the slots.
    held = leases.holding_slots().filter(ended_at=None, group__host__in=candidates)
    running = Counter(held.values_list("group__host", flat=True))
    # A paused or draining host counts as capacity, since it can be resumed.
    usable = hosts.live().filter(region=region).exclude(mode=Mode.RETIRED).prefetch_related("releases").in_bulk()
    assessments = []
    for host in candidates:
        obstacles: list[RemovalObstacle] = []
        if host.pk in usable:
            obstacles += _find_capacity_obstacles(fleet, usable[host.pk], needs, scheduled, near_until)
        obstacles += _find_work_obstacles(fleet, host, running[host.pk])
        ready = "Remove it." if host.mode == Mode.RETIRED else "Retire it, so that it takes no job, and remove it."
        first = obstacles[0].first if obstacles else ready
        assessments.append(HostRemoval(host=host.name, safe=not obstacles, first=first, obstacles=obstacles))
    return assessments

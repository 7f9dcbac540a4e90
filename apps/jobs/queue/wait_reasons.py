"""Working out what each queued job is waiting for. This is computed on demand, so the queue never stores it."""

from collections.abc import Iterable, Mapping
from functools import cache
from uuid import UUID

from django.db import models

from apps.core.db import raw_sql
from apps.core.states import Mode
from apps.fleet import eligibility, hosts, limits_in_force
from apps.fleet.limits_in_force import LimitsInForce
from apps.fleet.models import Host
from apps.jobs import sql
from apps.jobs.models import Job, JobState
from apps.jobs.queue import ceilings
from apps.policies.models import Route, WorkloadClass


class WaitingFor(models.TextChoices):
    SCHEDULE = "schedule"
    PAUSE = "pause"
    HOST = "host"
    IDENTITY = "identity"
    ROUTE = "route"
    CEILING = "ceiling"
    SLOT = "slot"


_CAPACITY_REASONS = (WaitingFor.SLOT, WaitingFor.ROUTE, WaitingFor.CEILING)


def get_wait_reasons(jobs: Iterable[Job]) -> dict[UUID, WaitingFor]:
    """Return the reason for each of the jobs that is queued, by job id."""
    if not (queued := [job.pk for job in jobs if job.state == JobState.QUEUED]):
        return {}
    get_live_hosts, load_limits = cache(hosts.get_live_with_releases), cache(limits_in_force.load)
    reasons, class_reasons = {}, {}
    for job_id, class_id, region_id, is_scheduled, is_behind, *policy in raw_sql.fetch_all(sql.WAITING_JOBS, [queued]):
        if not is_scheduled and (class_id, region_id) not in class_reasons:
            row = iter(policy)
            route, workload_class = sql.ROUTE_CEILINGS.read(row), sql.CLASS_MODE.read(row)
            workload_class.isolation = sql.ISOLATION.read(row)
            class_reasons[class_id, region_id] = (
                _get_class_reason(workload_class, route, get_live_hosts(region_id), load_limits(region_id))
                if route.pk
                else WaitingFor.ROUTE
            )
        reason = WaitingFor.SCHEDULE if is_scheduled else class_reasons[class_id, region_id]
        reasons[job_id] = WaitingFor.IDENTITY if is_behind and reason in _CAPACITY_REASONS else reason
    return reasons


def _get_class_reason(
    workload_class: WorkloadClass, route: Route, live: Mapping[Host, list[int]], in_force: LimitsInForce
) -> WaitingFor:
    """Return what the class's due jobs wait for, given the region's live hosts and their release ids."""
    class_id = workload_class.pk
    release_id = in_force.get_active_release_id(class_id)
    eligible = [host for host in live if eligibility.may_run(host, workload_class) and release_id in live[host]]
    held = {host_id for host_id, reservation in in_force.reservations.items() if reservation.is_held}
    serving = [host for host in eligible if host.mode == Mode.SERVING and host.pk not in held]
    if workload_class.mode == Mode.PAUSED or (eligible and not serving):
        return WaitingFor.PAUSE
    limits = (in_force.get_current_limit(host, class_id) for host in serving if not (host.shortage or host.note))
    if not (limit := next((limit for limit in limits if limit.per_host), None)):
        return WaitingFor.HOST
    if ceilings.is_route_at_ceiling(route):
        return WaitingFor.ROUTE
    return WaitingFor.CEILING if ceilings.is_class_at_ceiling(class_id, limit.ceiling) else WaitingFor.SLOT

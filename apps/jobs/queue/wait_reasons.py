"""Working out what each queued job is waiting for. This is computed on demand, so the queue never stores it."""

from collections.abc import Iterable, Iterator
from functools import cache
from uuid import UUID

from django.db import models

from apps.core.db import raw_sql
from apps.core.states import Mode
from apps.fleet import eligibility, hosts, limits_in_force
from apps.jobs.models import Job, JobState
from apps.jobs.queue import backlog, ceilings
from apps.policies.models import IsolationPolicy, Route, WorkloadClass


class WaitingFor(models.TextChoices):
    SCHEDULE = "schedule"
    PAUSE = "pause"
    HOST = "host"
    IDENTITY = "identity"
    ROUTE = "route"
    CEILING = "ceiling"
    SLOT = "slot"


_CAPACITY_REASONS = (WaitingFor.SLOT, WaitingFor.ROUTE, WaitingFor.CEILING)
_CLASS = raw_sql.ModelColumns(WorkloadClass, "class", only=["id", "mode", "isolation"])
_ISOLATION = raw_sql.ModelColumns(IsolationPolicy, "isolation")
_ROUTE = raw_sql.ModelColumns(Route, "route", only=["id", "max_jobs", "max_starts_per_minute"])
_STANDING = f"""
    SELECT job.id, job.workload_class_id, job.region_id, job.due_at > statement_timestamp(),
        job.identity_id IS NOT NULL AND (
            coalesce((SELECT job_id <> job.id FROM jobs_lease
                      WHERE identity_id = job.identity_id AND ended_at IS NULL), false)
            OR coalesce((SELECT queued_at < job.queued_at FROM jobs_job
                         WHERE identity_id = job.identity_id AND {backlog.IS_QUEUED}
                         ORDER BY finished_at, queued_at LIMIT 1), false)),
        {_ROUTE}, {_CLASS}, {_ISOLATION}
    FROM jobs_job job
    JOIN policies_workloadclass class ON class.id = job.workload_class_id
    JOIN policies_isolationpolicy isolation ON isolation.id = class.isolation_id
    LEFT JOIN policies_classroute way ON way.workload_class_id = class.id AND way.region_id = job.region_id
    LEFT JOIN policies_route route ON route.id = way.route_id
    WHERE job.id = ANY((SELECT %s::uuid[])::uuid[])
"""


def get_wait_reasons(jobs: Iterable[Job]) -> dict[UUID, WaitingFor]:
    """Return the reason for each of the jobs that is queued, by job id."""
    queued = [job.pk for job in jobs if job.state == JobState.QUEUED]
    if not queued:
        return {}
    live_in, in_force = cache(hosts.get_live), cache(limits_in_force.load)

    def for_class(region_id: int, policy: Iterator[object]) -> WaitingFor:
        route, workload_class = _ROUTE.read(policy), _CLASS.read(policy)
        if route.pk is None:
            return WaitingFor.ROUTE
        class_id, workload_class.isolation = workload_class.pk, _ISOLATION.read(policy)
        rules = in_force(region_id)
        eligible = [
            host
            for host in live_in(region_id)
            if eligibility.may_run(host, workload_class)
            and rules.get_active_release_id(class_id) in vars(host)["release_ids"]
        ]
        held = {host_id for host_id, reserved in rules.reservations.items() if reserved.is_held}
        modes = {Mode.PAUSED if host.pk in held else host.mode for host in eligible}
        if workload_class.mode == Mode.PAUSED or (modes and Mode.SERVING not in modes):
            return WaitingFor.PAUSE
        startable = [
            host
            for host in eligible
            if host.mode == Mode.SERVING and not (host.shortage or host.note or host.pk in held)
        ]
        if not (
            allowed := [limit for host in startable if (limit := rules.get_current_limit(host, class_id)).per_host]
        ):
            return WaitingFor.HOST
        if ceilings.is_route_at_ceiling(route):
            return WaitingFor.ROUTE
        return WaitingFor.CEILING if ceilings.is_class_at_ceiling(class_id, allowed[0].ceiling) else WaitingFor.SLOT

    reasons, class_reasons = {}, {}
    for job_id, class_id, region_id, is_scheduled, is_behind, *policy in raw_sql.fetch_all(_STANDING, [queued]):
        if not is_scheduled and (class_id, region_id) not in class_reasons:
            class_reasons[class_id, region_id] = for_class(region_id, iter(policy))
        reason = WaitingFor.SCHEDULE if is_scheduled else class_reasons[class_id, region_id]
        reasons[job_id] = WaitingFor.IDENTITY if is_behind and reason in _CAPACITY_REASONS else reason
    return reasons

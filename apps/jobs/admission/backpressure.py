"""Refusing jobs that the fleet cannot start in time, with an estimate of when to retry."""

import math
from collections.abc import Sequence

from apps.core.db import raw_sql
from apps.core.errors import AdmissionPaused, CannotStartInTime, Overloaded, QueueFull, Unavailable
from apps.core.states import Mode
from apps.fleet import limits_in_force
from apps.fleet.limits_in_force import LimitsInForce
from apps.fleet.models import Host, Level, Shortage
from apps.jobs.models import Job
from apps.jobs.queue import backlog, ceilings, forecast
from apps.jobs.queue.forecast import ClassCapacity
from apps.policies.models import Route, WorkloadClass

OPERATOR_RETRY_AFTER_S = 30
"""The Retry-After value when only an operator can remove the cause."""
DEFAULT_RETRY_AFTER_S = 5
MIN_ATTEMPTS_TO_FORECAST = 4
MAX_WAIT_SHARE = 0.9
"""A job is accepted if its estimated wait is within this share of the time that it may wait."""
RATIONED_WAIT_SHARE = 1 / 8
"""While a class recovers from a backlog, a job may wait only this share of the queue's maximum age."""

_CLASS = raw_sql.ModelColumns(WorkloadClass, "class", only=["id", "name", "mode", "queue_max_jobs"])
_LOCK = f"SELECT {_CLASS} FROM policies_workloadclass class WHERE id = %s FOR NO KEY UPDATE"
# Attempts that still run count with their time so far, so a slowdown shows before they end. The longest is left out.
# With the limit as a parameter, or the hosts as a plain array, PostgreSQL would plan it anew each time.
_SUPPLY = """
    WITH recent AS (
        SELECT extract(epoch FROM coalesce(finished_at, statement_timestamp()) - started_at)::float AS held_s
        FROM jobs_attempt
        WHERE counts_for_id = %(class)s AND error_kind <> 'infrastructure'
          AND started_at > statement_timestamp() - interval '2 hours'
        ORDER BY started_at DESC LIMIT {recent}
    ), holders AS (
        SELECT class.id, class.weight, attempt.host_id, count(*) AS slots
        FROM jobs_lease lease
        JOIN jobs_attempt attempt ON attempt.id = lease.attempt_id
        JOIN policies_workloadclass class ON class.id = attempt.counts_for_id
        WHERE lease.released_at IS NULL AND attempt.host_id = ANY((SELECT %(hosts)s::bigint[])::bigint[])
        GROUP BY class.id, attempt.host_id
    )
    SELECT (SELECT (sum(held_s) - max(held_s)) / (count(*) - 1) FROM recent HAVING count(*) >= %(fewest)s),
           (SELECT json_agg(json_build_array(id, weight, host_id, slots)) FROM holders)
"""


def check_capacity(job: Job, route: Route, eligible: Sequence[Host], max_wait_s: float, due_in_s: float) -> None:
    """Raise a Refusal if the job cannot be queued now. This takes no lock, so refusals never wait for each other."""
    workload_class = job.workload_class
    _require_serving(workload_class)
    live = [host for host in eligible if vars(host)["is_live"]]
    if live and all(host.shortage == Shortage.DISK for host in live):
        raise Unavailable("Every host that could run the job is short of disk.", retry_after_s=OPERATOR_RETRY_AFTER_S)
    in_force = limits_in_force.load(job.region_id)
    serving = [host for host in live if host.mode == Mode.SERVING]
    _require_unreserved_host(job, serving, in_force, due_in_s)
    _require_not_stopped(job, serving, in_force)
    if in_force.get_class_incident(workload_class.pk, Level.RATIONED):
        max_wait_s = min(max_wait_s, workload_class.queue_max_age_s * RATIONED_WAIT_SHARE)
    queued, ahead = backlog.get_upper_bound(job)
    if not queued:
        return
    capacity = _estimate_capacity(
        workload_class, route, [host for host in serving if host.pk not in in_force.reservations], in_force
    )
    excess = queued - workload_class.queue_max_jobs + 1
    if excess <= 0 and (
        due_in_s or not capacity or forecast.estimate_wait_s(ahead, capacity) <= max_wait_s * MAX_WAIT_SHARE
    ):
        return
    wait_s = forecast.estimate_wait_s(backlog.count_due(job), capacity) if capacity else 0

    refusal: Overloaded
    if excess > 0:
        draining_s = excess / forecast.estimate_jobs_per_s(capacity) if capacity else DEFAULT_RETRY_AFTER_S
        first_due_s = backlog.get_first_due_in_s(workload_class.pk)
        refusal = build_queue_full_error(workload_class, first_due_s + min(draining_s, workload_class.queue_max_age_s))
    elif wait_s > max_wait_s * MAX_WAIT_SHARE:
        refusal = CannotStartInTime(
            f"The job would wait about {wait_s:.1f} s to start, and may wait {max_wait_s:g} s.",
            retry_after_s=math.ceil(min(wait_s - max_wait_s * MAX_WAIT_SHARE, workload_class.queue_max_age_s)),
        )
    else:
        return
    refusal.backlog_s = wait_s
    raise refusal


def _require_unreserved_host(job: Job, serving: Sequence[Host], in_force: LimitsInForce, due_in_s: float) -> None:
    """Refuse the job if every host is reserved. A recurring job is queued anyway, since nobody would resubmit it."""
    if job.recurring_job or not serving or any(host.pk not in in_force.reservations for host in serving):
        return
    first = min((in_force.reservations[host.pk] for host in serving), key=lambda reservation: reservation.remaining_s)
    if due_in_s <= max(0, first.remaining_s):
        wait_s = max(DEFAULT_RETRY_AFTER_S, math.ceil(first.remaining_s))
        message = f"Every host that could run the job is reserved, for about {wait_s} s more, for {first.purpose}."
        raise AdmissionPaused(message, retry_after_s=wait_s)


def _require_not_stopped(job: Job, serving: Sequence[Host], in_force: LimitsInForce) -> None:
    incident = in_force.get_class_incident(job.workload_class_id, Level.STOPPED)
    stopped_by = [in_force.get_stopping_incident(host.pk) for host in serving if host.pk not in in_force.reservations]
    if stopped_by and all(stopped_by):
        incident = stopped_by[0]
    if incident and not job.recurring_job:
        message = f"Incident {incident} has stopped the admission of the class {job.workload_class}."
        raise AdmissionPaused(message, retry_after_s=OPERATOR_RETRY_AFTER_S)


def _estimate_capacity(
    workload_class: WorkloadClass, route: Route, hosts: Sequence[Host], in_force: LimitsInForce
) -> ClassCapacity | None:
    """Estimate the class's capacity. Return None if it has no host, or too few recent attempts to go by."""
    allowed = {
        host: limit
        for host in hosts
        if not host.shortage and (limit := in_force.get_current_limit(host, workload_class.pk)).per_host
    }
    hosts = list(allowed)
    slots = sum(limit.per_host for limit in allowed.values())
    scope = {"class": workload_class.pk, "hosts": [host.pk for host in hosts], "fewest": MIN_ATTEMPTS_TO_FORECAST}
    [(hold_s, holders)] = raw_sql.fetch_all(_SUPPLY.format(recent=40 + 2 * slots), scope)
    if not hosts or not hold_s:
        return None
    by_id, own_slots, other_slots, other_weights = {host.pk: host for host in hosts}, 0, 0.0, {}
    for class_id, weight, host_id, count in holders or []:
        if class_id == workload_class.pk:
            own_slots += count
        else:  # converted to slots of this class's size
            other_slots += (
                count
                * allowed[by_id[host_id]].carried
                / in_force.get_configured_limit(by_id[host_id], class_id).carried
            )
            other_weights[class_id] = weight
    size = sum(limit.carried for limit in allowed.values())
    max_slots = min(slots, route.max_jobs or math.inf, *(limit.ceiling or math.inf for limit in allowed.values()))
    return ClassCapacity(
        hold_s=hold_s,
        slots=size,
        free_slots=max(0, min(size - other_slots, max_slots) - own_slots),
        weight=workload_class.weight,
        other_slots=other_slots,
        other_weight=sum(other_weights.values()),
        starts_per_s=sum(1 / host.start_interval_s if host.start_interval_s else math.inf for host in hosts),
        max_slots=max_slots,
        route_starts_per_s=(route.max_starts_per_minute or math.inf) / 60,
        route_starts_left=ceilings.count_starts_left(route),
    )


def lock_class(class_id: int) -> WorkloadClass:
    """Lock the class against other submissions until the commit. Refuse if it was paused since the first check."""
    workload_class = _CLASS.read(iter(raw_sql.fetch_all(_LOCK, [class_id])[0]))
    _require_serving(workload_class)
    return workload_class


def _require_serving(workload_class: WorkloadClass) -> None:
    if workload_class.mode != Mode.SERVING:
        raise AdmissionPaused(
            f"The class {workload_class} is {workload_class.mode}, and takes no new jobs until it is resumed.",
            retry_after_s=OPERATOR_RETRY_AFTER_S,
        )


def build_queue_full_error(workload_class: WorkloadClass, wait_s: float) -> QueueFull:
    message = f"The class {workload_class} has its limit of {workload_class.queue_max_jobs} jobs queued."
    return QueueFull(message, retry_after_s=max(1, math.ceil(wait_s)))

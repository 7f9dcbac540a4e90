"""Refusing jobs that the fleet cannot start in time, with an estimate of when to retry."""

import math
from collections.abc import Sequence

from apps.core.db import raw_sql
from apps.core.db.read_cache import ReadCache
from apps.core.errors import AdmissionPaused, CannotStartInTime, Overloaded, QueueFull, Unavailable
from apps.core.states import Mode
from apps.fleet import limits_in_force
from apps.fleet.hosts import EligibleHost
from apps.fleet.limits_in_force import LimitsInForce
from apps.fleet.models import Host, Level, Shortage
from apps.jobs import sql
from apps.jobs.models import Job
from apps.jobs.queue import ceilings, forecast
from apps.jobs.queue.backlog import QueueCounts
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


def check_capacity(
    job: Job,
    route: Route,
    hosts: Sequence[EligibleHost],
    max_wait_s: float,
    due_in_s: float,
    read: ReadCache,
    backlog: QueueCounts,
) -> None:
    """Raise a Refusal if the job cannot be queued now. This takes no lock, so refusals never wait for each other."""
    workload_class = job.workload_class
    if paused := get_pause_refusal(workload_class):
        raise paused
    live = [host for host in hosts if host.is_live]
    if live and all(host.shortage == Shortage.DISK for host in live):
        raise Unavailable("Every host that could run the job is short of disk.", retry_after_s=OPERATOR_RETRY_AFTER_S)
    in_force = read(limits_in_force.load, job.region_id)
    serving = [host for host in live if host.mode == Mode.SERVING]
    unreserved = [host for host in serving if host.pk not in in_force.reservations]
    if not job.recurring_job:  # nobody would resubmit a recurring job, so it waits in the queue instead
        if serving and not unreserved:
            _require_due_after_reservations(serving, in_force, due_in_s)
        _require_not_stopped(workload_class, unreserved, in_force)
    if in_force.get_class_incident(workload_class.pk, Level.RATIONED):
        max_wait_s = min(max_wait_s, workload_class.queue_max_age_s * RATIONED_WAIT_SHARE)
    queued, ahead = backlog.get_upper_bound(job)
    if not queued:
        return
    capacity = read(_estimate_capacity, workload_class, route, tuple(unreserved), in_force)
    excess = queued - workload_class.queue_max_jobs + 1
    accepted_wait_s = max_wait_s * MAX_WAIT_SHARE
    if excess <= 0 and (due_in_s or not capacity or forecast.estimate_wait_s(ahead, capacity) <= accepted_wait_s):
        return
    wait_s = forecast.estimate_wait_s(backlog.count_due(job), capacity) if capacity else 0

    refusal: Overloaded
    if excess > 0:
        draining_s = excess / forecast.estimate_jobs_per_s(capacity) if capacity else DEFAULT_RETRY_AFTER_S
        first_due_s = backlog.get_first_due_in_s(workload_class.pk)
        refusal = build_queue_full_error(workload_class, first_due_s + min(draining_s, workload_class.queue_max_age_s))
    elif wait_s > accepted_wait_s:
        refusal = CannotStartInTime(
            f"The job would wait about {wait_s:.1f} s to start, and may wait {max_wait_s:g} s.",
            retry_after_s=math.ceil(min(wait_s - accepted_wait_s, workload_class.queue_max_age_s)),
        )
    else:
        return
    refusal.backlog_s = wait_s
    raise refusal


def _require_due_after_reservations(reserved: Sequence[Host], in_force: LimitsInForce, due_in_s: float) -> None:
    """Refuse a job that is due before any of these hosts is expected to return to service."""
    first = min((in_force.reservations[host.pk] for host in reserved), key=lambda reservation: reservation.remaining_s)
    if due_in_s <= max(0, first.remaining_s):
        wait_s = max(DEFAULT_RETRY_AFTER_S, math.ceil(first.remaining_s))
        message = f"Every host that could run the job is reserved, for about {wait_s} s more, for {first.purpose}."
        raise AdmissionPaused(message, retry_after_s=wait_s)


def _require_not_stopped(workload_class: WorkloadClass, hosts: Sequence[Host], in_force: LimitsInForce) -> None:
    """Refuse the job if an incident has stopped its class, or all of these hosts."""
    incident = in_force.get_class_incident(workload_class.pk, Level.STOPPED)
    stopped_by = [in_force.get_stopping_incident(host.pk) for host in hosts]
    if stopped_by and all(stopped_by):
        incident = stopped_by[0]
    if incident:
        message = f"Incident {incident} has stopped the admission of the class {workload_class}."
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
    slots = sum(limit.per_host for limit in allowed.values())
    hosts_by_id = {host.pk: host for host in allowed}
    params = {"class": workload_class.pk, "hosts": list(hosts_by_id), "min_attempts": MIN_ATTEMPTS_TO_FORECAST}
    [(hold_s, holders)] = raw_sql.fetch_all(sql.SLOT_USAGE.format(max_attempts=40 + 2 * slots), params)
    if not allowed or not hold_s:
        return None
    own_slots, other_slots, other_weights = 0, 0.0, {}
    for class_id, weight, host_id, count in holders or []:
        if class_id == workload_class.pk:
            own_slots += count
        else:  # converted to slots of this class's size
            host = hosts_by_id[host_id]
            other_slots += count * allowed[host].carried / in_force.get_configured_limit(host, class_id).carried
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
        starts_per_s=sum(1 / host.start_interval_s if host.start_interval_s else math.inf for host in allowed),
        max_slots=max_slots,
        route_starts_per_s=(route.max_starts_per_minute or math.inf) / 60,
        route_starts_left=ceilings.count_starts_left(route),
    )


def get_pause_refusal(workload_class: WorkloadClass) -> AdmissionPaused | None:
    if workload_class.mode == Mode.SERVING:
        return None
    message = f"The class {workload_class} is {workload_class.mode}, and takes no new jobs until it is resumed."
    return AdmissionPaused(message, retry_after_s=OPERATOR_RETRY_AFTER_S)


def build_queue_full_error(workload_class: WorkloadClass, wait_s: float) -> QueueFull:
    message = f"The class {workload_class} has its limit of {workload_class.queue_max_jobs} jobs queued."
    return QueueFull(message, retry_after_s=max(1, math.ceil(wait_s)))

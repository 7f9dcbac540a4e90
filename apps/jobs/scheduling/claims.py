"""Claiming a group's next job: lock the host, read a snapshot, rank the classes, and start an attempt."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime

from django.db import IntegrityError, transaction

from apps.core.db import advisory_locks, raw_sql
from apps.core.events import event_log
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.core.states import Mode
from apps.fleet import groups, limits_in_force
from apps.fleet import sql as fleet_sql
from apps.fleet.models import HEARTBEAT_TIMEOUT, OPERATIONAL_STATES, Group, Host
from apps.jobs import sql
from apps.jobs.lifecycle import attempt_start, transitions
from apps.jobs.lifecycle.attempt_start import Claim
from apps.jobs.models import Job
from apps.jobs.queue import ceilings, claimable
from apps.jobs.queue.claimable import JobQueue
from apps.jobs.scheduling import placement
from apps.jobs.scheduling.claim_limits import ClaimLimits
from apps.jobs.scheduling.placement import AvailableGroup, UsedSlot
from apps.policies.models import ClassRoute, Route

_NO_ROUTE = Failure(ErrorKind.POLICY, "route_missing", "The job's class no longer has a route in the job's region.")
_MAX_HEARTBEAT_AGE_S = HEARTBEAT_TIMEOUT.total_seconds() / 3
"""A silent group is skipped long before it counts as lost, or it would block the host's other groups."""


class _StaleSnapshot(Exception):
    """The claim must start again from a new snapshot. What it has written so far is committed."""


class StartTooSoon(Exception):
    """A job could start, but the host's last start was too recent."""

    def __init__(self, wait_s: float) -> None:
        self.wait_s = wait_s


def claim_job(group: Group, *, is_polling: bool = False) -> Claim | None:
    """Start an attempt in the group, if the host's next slot goes to that group. `group.host` must be loaded.

    Pass `is_polling` while the hosts poll for jobs instead of listening for notifications.
    """
    job_queue = claimable.for_region(group.host.region_id, lacks_sandbox=group.sandboxed is False)
    return _claim_from(job_queue, group, is_polling=is_polling)


def claim_trial_job(group: Group) -> Claim | None:
    """Start one of the host's trial jobs. These ignore pauses and ceilings, but not a shortage on the host."""
    return _claim_from(claimable.for_trials(group.host_id, group.reservation_id), group, is_polling=False)


def _claim_from(job_queue: JobQueue, group: Group, *, is_polling: bool) -> Claim | None:
    while waiting_since := job_queue.get_waiting_since():
        try:
            # No exception may leave the transaction: a rollback makes psycopg forget its prepared statements.
            with transaction.atomic():
                try:
                    return _claim_one(job_queue, group, waiting_since, is_polling=is_polling)
                except _StaleSnapshot:
                    continue
                except StartTooSoon as too_soon:
                    wait_s = too_soon.wait_s
            raise StartTooSoon(wait_s)
        except IntegrityError as error:
            # Another host leased the identity first, for a job that became due between its snapshot and ours.
            if "one_lease_per_identity" not in str(error):
                raise
    return None


def _lock_host(group: Group) -> tuple[Host, datetime]:
    """Lock the host's row, which every claim does, so that its slots cannot change until the commit."""
    (row,) = map(iter, raw_sql.fetch_all(sql.LOCK_HOST, [group.host_id]))
    return fleet_sql.HOST.read(row), next(row)


def _load_groups(limits: ClaimLimits) -> tuple[list[UsedSlot], list[AvailableGroup], float]:
    """Return the host's used slots, its groups that could start a job, and the seconds since its last start."""
    params = {"host": limits.host.pk, "reservation": limits.group.reservation_id or 0, "max_age": _MAX_HEARTBEAT_AGE_S}
    used_slots, available, since_last_s = [], [], math.inf
    for group_id, release_id, pool, sandboxed, is_available, leases in raw_sql.fetch_all(sql.GROUPS_WITH_SLOTS, params):
        for class_id, age_s in leases or ():
            used_slots.append(limits.build_used_slot(class_id, release_id, group_id))
            since_last_s = min(since_last_s, max(0, age_s))
        if is_available:
            available.append(AvailableGroup(group_id, release_id, pool, sandboxed))
    return used_slots, available, since_last_s


def _load_class_routes(class_ids: Iterable[int], host: Host) -> dict[int, ClassRoute]:
    class_routes = {}
    for row in map(iter, raw_sql.fetch_all(sql.CLASS_ROUTES, [host.region_id, list(class_ids)])):
        class_route = sql.CLASS_ROUTE.read(row)
        class_route.route, class_route.region = sql.ROUTE.read(row), sql.REGION.read(row)
        class_route.workload_class = workload_class = sql.CLASS_FOR_CLAIM.read(row)
        workload_class.isolation, workload_class.owner = sql.ISOLATION.read(row), sql.OWNER.read(row)
        class_routes[class_route.workload_class_id] = class_route
    return class_routes


def _claim_one(
    job_queue: JobQueue, group: Group, waiting_since: Mapping[int, datetime], *, is_polling: bool
) -> Claim | None:
    began_at, is_trial = time.monotonic(), job_queue.is_trial
    host, now = _lock_host(group)
    if host.shortage or not (is_trial or (host.state in OPERATIONAL_STATES and host.mode == Mode.SERVING)):
        return None
    # Many hosts see each job, and all but the first can stop here. The row lock briefly hides a job that this host may
    # not take after all, which is harmless only while the other hosts poll.
    if is_polling and not any(map(job_queue.lock_next, waiting_since)):
        return None
    limits = ClaimLimits(host, group, limits_in_force.load(host.region_id), is_trial)
    used_slots, available, since_last_s = _load_groups(limits)
    if placement.is_full(used_slots):
        return None
    if since_last_s < host.start_interval_s:
        raise StartTooSoon(host.start_interval_s - since_last_s)
    class_routes = _load_class_routes(waiting_since, host)
    for class_id in waiting_since.keys() - class_routes.keys():
        if job := job_queue.lock_next(class_id):
            transitions.fail_queued(job, _NO_ROUTE)
            raise _StaleSnapshot

    waiting_classes = {
        class_id: waiting_class
        for class_id, class_route in class_routes.items()
        if (waiting_class := limits.build_waiting_class(class_route, waiting_since[class_id]))
    }
    if all(waiting.is_at_ceiling for waiting in waiting_classes.values()):
        return None
    size, candidates = host.provisional_limit, list(waiting_classes.values())
    slots_by_class = placement.count_slots_by_class(used_slots, size)
    shares = placement.FairShares.from_json(host.shares).advance_to(now.timestamp(), candidates, slots_by_class)
    for class_id, group_id in placement.rank(candidates, available, used_slots, shares, size, group.pk):
        if group_id != group.pk:
            event_log.notify_hosts("group.wanted", group_id)
            return None
        if job := job_queue.lock_next(class_id):
            if limits.should_canary_skip(job):
                continue
            ceiling = waiting_classes[class_id].ceiling
            claimed = _start_within_ceilings(job, group, class_routes[class_id], ceiling, began_at)
            if len(candidates) > 1 or host.shares:  # shares are stored only while classes compete
                used_slots.append(limits.build_used_slot(class_id, group.release_id, group.pk))
                after = replace(shares, running=placement.count_slots_by_class(used_slots, size))
                Host.objects.filter(pk=host.pk).update(shares=after.to_json() if len(candidates) > 1 else {})
            return claimed
    return None


def _start_within_ceilings(
    job: Job, group: Group, class_route: ClassRoute, ceiling: int | None, began_at: float
) -> Claim:
    job.workload_class, job.region = class_route.workload_class, class_route.region
    route = class_route.route
    # Other hosts count against the same ceilings. A claim locks one class and then one route, so none can deadlock.
    if ceiling:
        advisory_locks.acquire(f"ceiling of class {job.workload_class_id}")
        if ceilings.is_class_at_ceiling(job.workload_class_id, ceiling):
            raise _StaleSnapshot
    is_counted = route.has_ceiling and not job.trial_host_id
    if is_counted and ceilings.is_route_at_ceiling(Route.objects.select_for_update(no_key=True).get(pk=route.pk)):
        raise _StaleSnapshot
    try:
        claimed = attempt_start.start(job, group, route, began_at, has_ceiling=bool(ceiling) or is_counted)
    except JobFailed as error:
        transitions.fail_queued(job, error.failure)
        raise _StaleSnapshot from None
    if not group.pool:
        groups.drain(group, "used")
    return claimed

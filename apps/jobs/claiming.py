"""Giving a group its next job: snapshot, decide, commit."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from django.db import IntegrityError, connection, transaction
from django.db.models.functions import Now

from apps.browser.outcome import ErrorKind, Failure, JobFailed
from apps.core import events
from apps.core.states import Mode
from apps.fleet import eligibility, groups
from apps.fleet.models import SILENCE, Group, Host, HostState
from apps.jobs import ceilings, ending, placement, queue, starting
from apps.jobs.models import Job, JobState
from apps.jobs.starting import Claim
from apps.policies.models import ClassRoute, Route

_NO_ROUTE = Failure(ErrorKind.POLICY, "route_missing", "The job's class no longer has a route in the job's region.")


class _LookAgain(Exception):
    """The snapshot is out of date. What the claim has written so far stands."""


class TooSoon(Exception):
    """A job could start, but the host's last start was too recent."""

    def __init__(self, wait_s: float) -> None:
        self.wait_s = wait_s


def claim(group: Group) -> Claim | None:
    """Starts an attempt in the group, if the host's next slot is for it. `group` comes with its host."""
    while heads := queue.heads(group.host.region_id):
        asked_at = time.monotonic()
        try:
            with transaction.atomic(), suppress(_LookAgain):
                return _claim_one(group, heads, asked_at)
        except IntegrityError as error:
            # Another host leased the identity, for a job that fell due between its look and ours.
            if "one_lease_per_identity" not in str(error):
                raise
    return None


@transaction.atomic
def claim_trial(group: Group) -> Claim | None:
    """Starts one of the host's trial jobs. They ignore pauses, but not a shortage or the host's limit."""
    asked_at = time.monotonic()
    host, slots = _lock_host(group)
    due = host.trials.filter(state=JobState.QUEUED, due_at__lte=Now(), start_by__gt=Now())
    job = due.select_for_update(no_key=True, skip_locked=True).first()
    if job is None or host.shortage or len(slots) >= host.limit:
        return None
    class_route = _class_routes([job.workload_class_id], host).get(job.workload_class_id)
    if class_route is None:
        return None
    contender = _contender(class_route, job.queued_at)
    if not any(it.group_id == group.pk and it.suits(contender) for it in _openings(host, slots)):
        return None
    with suppress(_LookAgain):
        return _start(job, group, class_route, asked_at)
    return None


class _Slot(NamedTuple):
    group_id: int
    class_id: int | None
    taken_at: datetime


# These run for every job, and as querysets they took longer to compile than to answer.
_HOST = "SELECT *, statement_timestamp() AS now FROM fleet_host WHERE id = %s FOR NO KEY UPDATE"
_SLOTS = """
    SELECT lease.group_id, attempt.counts_for_id, attempt.started_at
    FROM jobs_lease lease JOIN jobs_attempt attempt ON attempt.id = lease.attempt_id
    WHERE lease.released_at IS NULL AND attempt.host_id = %s
"""
_ANSWERING = """
    SELECT grp.id, grp.pool, grp.sandboxed, grp."limit"
    FROM fleet_group grp JOIN policies_release release ON release.id = grp.release_id
    WHERE grp.host_id = %s AND grp.state = 'active' AND grp.mode = 'serving' AND release.state = 'active'
      AND grp.heartbeat_at > statement_timestamp() - make_interval(secs => %s)
    ORDER BY grp.id
"""


def _rows(query: str, *params: float) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(query, params)
        return list(cursor)


def _lock_host(group: Group) -> tuple[Host, list[_Slot]]:
    """Every claim on a host passes this lock, so its slots stay as they are until the commit."""
    (host,) = Host.objects.raw(_HOST, [group.host_id])
    return host, [_Slot(*row) for row in _rows(_SLOTS, host.pk)]


def _class_routes(class_ids: Iterable[int], host: Host) -> dict[int, ClassRoute]:
    class_routes = ClassRoute.objects.filter(workload_class__in=class_ids, region=host.region_id)
    related = ("route", "region", "workload_class__isolation", "workload_class__owner")
    return {it.workload_class_id: it for it in class_routes.select_related(*related)}


def _claim_one(group: Group, heads: Mapping[int, tuple[datetime, int]], asked_at: float) -> Claim | None:
    host, slots = _lock_host(group)
    if host.state != HostState.READY or host.mode != Mode.SERVING or host.shortage or len(slots) >= host.limit:
        return None
    now: datetime = vars(host)["now"]
    since_last_s = min((max(0, (now - slot.taken_at).total_seconds()) for slot in slots), default=math.inf)
    if since_last_s < host.start_interval_s:
        raise TooSoon(host.start_interval_s - since_last_s)
    class_routes = _class_routes(heads, host)
    for class_id in heads.keys() - class_routes.keys():
        if job := queue.take(class_id, host.region_id):
            ending.fail_queued(job, _NO_ROUTE)
            raise _LookAgain

    contenders = [
        replace(_contender(class_route, heads[class_id][0]), is_held_back=ceilings.is_reached(class_route.route))
        for class_id, class_route in class_routes.items()
        if class_route.workload_class.mode != Mode.PAUSED and eligibility.may_run(host, class_route.workload_class)
    ]
    if all(it.is_held_back for it in contenders):
        return None
    running = Counter(slot.class_id for slot in slots if slot.class_id)
    shares = placement.Shares.read(host.shares).brought_to(now.timestamp(), contenders, running)
    for class_id, group_id in placement.rank(contenders, _openings(host, slots), shares, host.limit, asking=group.pk):
        if group_id != group.pk:
            events.wake_hosts("group.wanted", group_id)
            return None
        if job := queue.take(class_id, host.region_id):
            claimed = _start(job, group, class_routes[class_id], asked_at)
            if len(contenders) > 1 or host.shares:
                after = replace(shares, running=running + Counter([class_id]))
                Host.objects.filter(pk=host.pk).update(shares=after.stored() if len(contenders) > 1 else {})
            return claimed
    return None


def _contender(class_route: ClassRoute, waiting_since: datetime) -> placement.Contender:
    workload_class = class_route.workload_class
    policy = workload_class.isolation
    return placement.Contender(
        workload_class.pk, policy.shared_pool, policy.require_sandbox, workload_class.weight, waiting_since
    )


def _openings(host: Host, slots: Sequence[_Slot]) -> list[placement.Opening]:
    busy = Counter(slot.group_id for slot in slots)
    # A group that has missed heartbeats is passed over well before it is given up, or it would hold up the others.
    return [
        placement.Opening(group_id, pool, bool(sandboxed))
        for group_id, pool, sandboxed, limit in _rows(_ANSWERING, host.pk, SILENCE.total_seconds() / 3)
        if busy[group_id] < limit
    ]


def _start(job: Job, group: Group, class_route: ClassRoute, asked_at: float) -> Claim:
    job.workload_class, job.region = class_route.workload_class, class_route.region
    route = class_route.route
    # Other hosts count against the same ceilings. One route at most is locked in a claim, so none can deadlock.
    is_counted = route.has_ceiling and not job.trial_host_id
    if is_counted and ceilings.is_reached(Route.objects.select_for_update(no_key=True).get(pk=route.pk)):
        raise _LookAgain
    try:
        claimed = starting.start(job, group, route, asked_at)
    except JobFailed as refused:
        ending.fail_queued(job, refused.failure)
        raise _LookAgain from None
    if not group.pool:
        groups.drain(group, "used")
    return claimed

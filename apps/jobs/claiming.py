"""Giving a group its next job: snapshot, decide, commit."""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

from django.db import IntegrityError, transaction
from django.db.models.functions import Now

from apps.browser.outcome import ErrorKind, Failure, JobFailed
from apps.core import events
from apps.fleet import eligibility, groups
from apps.fleet.models import SILENCE, Group, GroupState, Host, HostState
from apps.jobs import ceilings, ending, placement, queue, starting
from apps.jobs.models import Lease
from apps.jobs.starting import Claim
from apps.policies.models import ClassRoute, ReleaseState, Route

_NO_ROUTE = Failure(ErrorKind.POLICY, "route_missing", "The job's class no longer has a route in the job's region.")


class _LookAgain(Exception):
    """The snapshot is out of date. What the claim has written so far stands."""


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


def _claim_one(group: Group, heads: Mapping[int, tuple[datetime, int]], asked_at: float) -> Claim | None:
    # Every claim on a host passes this lock, so the counts below stay true until the commit.
    host = Host.objects.select_for_update(no_key=True).get(pk=group.host_id)
    slots = list(Lease.objects.filter(released_at=None, group__host=host).values_list("group", "job__workload_class"))
    if host.state != HostState.ACTIVE or len(slots) >= host.limit:
        return None
    class_routes = {
        class_route.workload_class_id: class_route
        for class_route in ClassRoute.objects.filter(workload_class__in=heads, region=host.region_id).select_related(
            "route", "region", "workload_class__isolation", "workload_class__owner"
        )
    }
    for class_id in heads.keys() - class_routes.keys():
        if job := queue.take(class_id, host.region_id):
            ending.fail_queued(job, _NO_ROUTE)
            raise _LookAgain

    contenders = [
        _contender(class_route, heads[class_id][0])
        for class_id, class_route in class_routes.items()
        if eligibility.may_run(host, class_route.workload_class) and not ceilings.is_reached(class_route.route)
    ]
    openings = _openings(host, Counter(group_id for group_id, _ in slots))
    running = Counter(class_id for _, class_id in slots)
    for class_id, group_id in placement.rank(contenders, openings, running, asking=group.pk):
        if group_id != group.pk:
            events.wake_hosts("group.wanted", group_id)
            return None
        if claimed := _start_first(group, class_routes[class_id], asked_at):
            return claimed
    return None


def _contender(class_route: ClassRoute, waiting_since: datetime) -> placement.Contender:
    workload_class = class_route.workload_class
    policy = workload_class.isolation
    return placement.Contender(
        workload_class.pk, policy.shared_pool, policy.require_sandbox, workload_class.weight, waiting_since
    )


def _openings(host: Host, busy: Mapping[int, int]) -> list[placement.Opening]:
    # A group that has missed heartbeats is passed over well before it is given up, or it would hold up the others.
    answering = Group.objects.filter(
        host=host, state=GroupState.ACTIVE, release__state=ReleaseState.ACTIVE, heartbeat_at__gt=Now() - SILENCE / 3
    )
    return [
        placement.Opening(group_id, pool, bool(sandboxed))
        for group_id, pool, sandboxed, limit in answering.order_by("pk").values_list("pk", "pool", "sandboxed", "limit")
        if busy.get(group_id, 0) < limit
    ]


def _start_first(group: Group, class_route: ClassRoute, asked_at: float) -> Claim | None:
    job = queue.take(class_route.workload_class_id, class_route.region_id)
    if job is None:
        return None
    job.workload_class, job.region = class_route.workload_class, class_route.region
    route = class_route.route
    # Other hosts count against the same ceilings. One route at most is locked in a claim, so none can deadlock.
    if route.has_ceiling and ceilings.is_reached(Route.objects.select_for_update(no_key=True).get(pk=route.pk)):
        raise _LookAgain
    try:
        claimed = starting.start(job, group, route, asked_at)
    except JobFailed as refused:
        ending.fail_queued(job, refused.failure)
        raise _LookAgain from None
    if not group.pool:
        groups.drain(group, "used")
    return claimed

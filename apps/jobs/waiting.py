"""What queued jobs wait for. It is worked out when asked, so it is never stale and costs the queue no writes."""

from collections.abc import Iterable
from functools import cache
from uuid import UUID

from django.contrib.postgres.aggregates import ArrayAgg
from django.db import models
from django.db.models import Exists, OuterRef, Q
from django.db.models.functions import Now

from apps.core.states import Mode
from apps.fleet import allowances, eligibility, hosts
from apps.jobs import ceilings
from apps.jobs.models import Job, JobState
from apps.policies.models import ClassRoute


class WaitingFor(models.TextChoices):
    SCHEDULE = "schedule"
    PAUSE = "pause"
    HOST = "host"
    IDENTITY = "identity"
    ROUTE = "route"
    CEILING = "ceiling"
    SLOT = "slot"


_PLACES = (WaitingFor.SLOT, WaitingFor.ROUTE, WaitingFor.CEILING)


def reasons(jobs: Iterable[Job]) -> dict[UUID, WaitingFor]:
    """For those of the jobs that are queued."""
    queued = [job.pk for job in jobs if job.state == JobState.QUEUED]
    if not queued:
        return {}
    ahead = Q(state=JobState.RUNNING) | Q(state=JobState.QUEUED, trial_host=None, queued_at__lt=OuterRef("queued_at"))
    rows = Job.objects.filter(pk__in=queued).annotate(
        early=Q(due_at__gt=Now()),
        behind=Exists(Job.objects.filter(ahead, identity=OuterRef("identity")).exclude(pk=OuterRef("pk"))),
    )
    live = list(hosts.live().annotate(release_ids=ArrayAgg("releases")))
    in_force = cache(allowances.read)

    @cache
    def for_class(class_id: int, region_id: int) -> WaitingFor:
        class_routes = ClassRoute.objects.select_related("route", "workload_class__isolation")
        class_route = class_routes.filter(workload_class=class_id, region=region_id).first()
        if class_route is None:
            return WaitingFor.ROUTE
        workload_class = class_route.workload_class
        rules = in_force(region_id)
        eligible = [
            it
            for it in live
            if it.region_id == region_id
            and eligibility.may_run(it, workload_class)
            and rules.release_of(class_id) in vars(it)["release_ids"]
        ]
        held = {host_id for host_id, reserved in rules.reservations.items() if reserved.is_held}
        modes = {Mode.PAUSED if host.pk in held else host.mode for host in eligible} - {Mode.RETIRED}
        if workload_class.mode == Mode.PAUSED or (modes and Mode.SERVING not in modes):
            return WaitingFor.PAUSE
        able = [it for it in eligible if it.mode == Mode.SERVING and not (it.shortage or it.note or it.pk in held)]
        if not (allowed := [own for it in able if (own := rules.now(it, class_id)).per_host]):
            return WaitingFor.HOST
        if ceilings.is_reached(class_route.route):
            return WaitingFor.ROUTE
        return WaitingFor.CEILING if ceilings.class_is_at(class_id, allowed[0].ceiling) else WaitingFor.SLOT

    found = {}
    for job_id, class_id, region_id, early, behind in rows.values_list(
        "pk", "workload_class", "region", "early", "behind"
    ):
        reason = WaitingFor.SCHEDULE if early else for_class(class_id, region_id)
        found[job_id] = WaitingFor.IDENTITY if behind and reason in _PLACES else reason
    return found

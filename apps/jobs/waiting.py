"""What queued jobs wait for. It is worked out when asked, so it is never stale and costs the queue no writes."""

from collections.abc import Iterable
from functools import cache
from uuid import UUID

from django.db import models
from django.db.models import Exists, OuterRef, Q
from django.db.models.functions import Now

from apps.core.states import Mode
from apps.fleet import eligibility, hosts
from apps.jobs import ceilings
from apps.jobs.models import Job, JobState
from apps.policies.models import ClassRoute, ReleaseState


class WaitingFor(models.TextChoices):
    SCHEDULE = "schedule"
    PAUSE = "pause"
    HOST = "host"
    IDENTITY = "identity"
    ROUTE = "route"
    SLOT = "slot"


def reasons(jobs: Iterable[Job]) -> dict[UUID, WaitingFor]:
    """For those of the jobs that are queued."""
    queued = [job.pk for job in jobs if job.state == JobState.QUEUED]
    if not queued:
        return {}
    ahead = Q(state=JobState.RUNNING) | Q(state=JobState.QUEUED, queued_at__lt=OuterRef("queued_at"))
    rows = Job.objects.filter(pk__in=queued).annotate(
        early=Q(due_at__gt=Now()),
        behind=Exists(Job.objects.filter(ahead, identity=OuterRef("identity")).exclude(pk=OuterRef("pk"))),
    )
    live = list(hosts.live().filter(releases__state=ReleaseState.ACTIVE))

    @cache
    def for_class(class_id: int, region_id: int) -> WaitingFor:
        class_routes = ClassRoute.objects.select_related("route", "workload_class__isolation")
        class_route = class_routes.filter(workload_class=class_id, region=region_id).first()
        if class_route is None:
            return WaitingFor.ROUTE
        workload_class = class_route.workload_class
        eligible = [it for it in live if it.region_id == region_id and eligibility.may_run(it, workload_class)]
        modes = {host.mode for host in eligible} - {Mode.RETIRED}
        if workload_class.mode == Mode.PAUSED or (modes and Mode.SERVING not in modes):
            return WaitingFor.PAUSE
        if not any(host.mode == Mode.SERVING and not host.shortage and not host.note for host in eligible):
            return WaitingFor.HOST
        return WaitingFor.ROUTE if ceilings.is_reached(class_route.route) else WaitingFor.SLOT

    found = {}
    for job_id, class_id, region_id, early, behind in rows.values_list(
        "pk", "workload_class", "region", "early", "behind"
    ):
        reason = WaitingFor.SCHEDULE if early else for_class(class_id, region_id)
        found[job_id] = WaitingFor.IDENTITY if behind and reason in (WaitingFor.SLOT, WaitingFor.ROUTE) else reason
    return found

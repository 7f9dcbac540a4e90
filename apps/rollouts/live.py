"""A canary's live jobs, beside those of the active release."""

from datetime import timedelta

from django.db.models import Count, F, Q, QuerySet
from django.db.models.functions import Now

from apps.fleet.models import Group, Shortage
from apps.jobs.models import Attempt
from apps.rollouts import threshold
from apps.rollouts.evidence import LiveFigures
from apps.rollouts.models import Canary, CanaryState
from apps.rollouts.threshold import Try

LATEST = 200
"""Of each release's jobs. A window, so that a canary which goes bad late is not excused by its good start."""
_FEWEST_BESIDE = 20
_LONGEST_BACK = timedelta(days=7)


def _tries(attempts: QuerySet[Attempt]) -> list[Try]:
    rows = attempts.values_list(F("finished_at") - F("started_at"), "error_kind")[:LATEST]
    return [Try(held.total_seconds(), bool(kind)) for held, kind in rows]


def figures(canary: Canary) -> LiveFigures:
    if canary.state != CanaryState.RUNNING:
        return LiveFigures.model_validate(canary.figures)
    ended = Attempt.objects.filter(counts_for=canary.workload_class_id, host__region=canary.region_id)
    # What a person or a rule stopped says nothing of the browser.
    ended = ended.exclude(finished_at=None).exclude(error_code="cancelled").exclude(error_kind="policy")
    ours = ended.filter(release=canary.release_id, started_at__gte=canary.created_at).order_by("-started_at")
    theirs = ended.filter(release=canary.baseline_id, started_at__gt=Now() - _LONGEST_BACK).order_by("-started_at")
    since = min(ours.values_list("started_at", flat=True)[:LATEST], default=canary.created_at)
    # Of the same time where there are enough, so that a site's bad hour hits both alike.
    beside = _tries(theirs.filter(started_at__gte=since))
    found = threshold.judge(beside if len(beside) >= _FEWEST_BESIDE else _tries(theirs), _tries(ours), canary.threshold)
    # Jobs that failed on both releases alike, as when the site is down, show nothing of the candidate.
    by_host = dict(ours.order_by().values_list("host").annotate(done=Count("pk", filter=Q(error_kind=""))))
    for host in canary.hosts.all():
        found.jobs_by_shape[host.shape] = found.jobs_by_shape.get(host.shape, 0) + by_host.get(host.pk, 0)
        if host.shortage == Shortage.MEMORY and host.pk in by_host:
            found.crossed = found.crossed or f"Its host {host} ran short of memory."
    groups = Group.objects.filter(host__in=canary.hosts.all(), release=canary.release_id, reservation=None)
    latest = groups.filter(created_at__gte=canary.created_at).exclude(started_at=None).order_by("-pk")[:2]
    if [it.reason for it in latest] == ["launch_failed"] * 2:
        found.crossed = f"Its browser does not start. {latest[0].detail}".strip()
    return found

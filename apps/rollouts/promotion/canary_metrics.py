"""A canary's live jobs, beside those of the active release."""

from collections import defaultdict
from datetime import datetime, timedelta
from functools import partial

from django.db.models import Case, Exists, F, Q, QuerySet, Subquery, When
from django.db.models.expressions import Combinable
from django.db.models.functions import Now

from apps.fleet.models import Group, GroupState, Host, Shortage
from apps.jobs.models import Attempt
from apps.rollouts.evidence import LiveFigures
from apps.rollouts.models import Canary, CanaryState
from apps.rollouts.promotion import canary_threshold
from apps.rollouts.promotion.canary_threshold import LiveAttempt

WINDOW_JOBS = 200
"""Of each release's jobs. A window, so that a canary which goes bad late is not excused by its good start.

Each shape's jobs are counted up to this too, which is more than the gate asks for.
"""
_MIN_CONCURRENT_JOBS = 20
_MAX_LOOKBACK = timedelta(days=7)


def _read_latest(attempts: QuerySet[Attempt]) -> list[tuple[datetime, LiveAttempt]]:
    rows = attempts.values_list("started_at", F("finished_at") - F("started_at"), "error_kind")[:WINDOW_JOBS]
    return [(at, LiveAttempt(held.total_seconds(), bool(kind))) for at, held, kind in rows]


def _get_finished_attempts(
    canary: Canary, release_id: int, since: datetime | Combinable, **where: list[Host]
) -> QuerySet[Attempt]:
    """The latest first. No index has a release's attempts, so they are reached through its groups.

    Otherwise the search for a few of them would read all of the class's, back to `since`.
    """
    groups = Group.objects.filter(release=release_id, host__region=canary.region_id, **where)
    groups = groups.filter(Q(closed_at=None) | Q(closed_at__gte=since))
    is_open = Exists(groups.exclude(state=GroupState.CLOSED))
    until = Case(When(is_open, then=Now()), default=Subquery(groups.order_by("-closed_at").values("closed_at")[:1]))
    ended = Attempt.objects.filter(counts_for=canary.workload_class_id, group__in=groups)
    ended = ended.filter(started_at__gte=since, started_at__lte=until)
    # What a person or a rule stopped says nothing of the browser.
    ended = ended.exclude(finished_at=None).exclude(error_code="cancelled").exclude(error_kind="policy")
    return ended.order_by("-started_at")


def get_figures(canary: Canary) -> LiveFigures:
    if canary.state != CanaryState.RUNNING:
        return LiveFigures.model_validate(canary.figures)
    of_ours = partial(_get_finished_attempts, canary, canary.release_id, canary.created_at)
    ours, theirs = (
        _read_latest(of_ours()),
        _read_latest(_get_finished_attempts(canary, canary.baseline_id, Now() - _MAX_LOOKBACK)),
    )
    since = ours[-1][0] if ours else canary.created_at
    # Of the same time where there are enough, so that a site's bad hour hits both alike.
    beside = [it for at, it in theirs if at >= since]
    baseline = beside if len(beside) >= _MIN_CONCURRENT_JOBS else [it for _, it in theirs]
    found = canary_threshold.evaluate(baseline, [it for _, it in ours], canary.threshold)
    by_shape = defaultdict(list)
    for host in canary.hosts.all():
        by_shape[host.shape].append(host)
        if host.shortage == Shortage.MEMORY and of_ours(host__in=[host])[:1]:
            found.crossed = found.crossed or f"Its host {host} ran short of memory."
    for shape, hosts in by_shape.items():
        # Jobs that failed on both releases alike, as when the site is down, show nothing of the candidate.
        done = of_ours(host__in=hosts).filter(error_kind="")
        found.jobs_by_shape[shape] = len(done.values_list("pk")[:WINDOW_JOBS])
    groups = Group.objects.filter(host__in=canary.hosts.all(), release=canary.release_id, reservation=None)
    latest = groups.filter(created_at__gte=canary.created_at).exclude(started_at=None).order_by("-pk")[:2]
    if [it.reason for it in latest] == ["launch_failed"] * 2:
        found.crossed = f"Its browser does not start. {latest[0].detail}".strip()
    return found

"""Measure a canary's live jobs against those of the active release."""

from collections import defaultdict
from datetime import datetime, timedelta
from functools import partial

from django.db.models import Case, Exists, F, Q, QuerySet, Subquery, When
from django.db.models.expressions import Combinable
from django.db.models.functions import Now

from apps.fleet.models import Group, GroupState, Host, Shortage
from apps.jobs.models import Attempt, Job
from apps.jobs.warning_codes import NOT_SETTLED, get_codes
from apps.rollouts.evidence import LiveFigures
from apps.rollouts.models import Canary, CanaryState
from apps.rollouts.promotion import canary_threshold
from apps.rollouts.promotion.canary_threshold import LiveAttempt

WINDOW_JOBS = 200
"""Only each release's latest jobs count, so that a good start does not hide a canary that fails later.

The count of jobs for each host shape has the same cap, which is more than the gate needs.
"""
_MIN_CONCURRENT_JOBS = 20
_MAX_LOOKBACK = timedelta(days=7)


def _read_latest(attempts: QuerySet[Attempt]) -> list[tuple[datetime, LiveAttempt]]:
    rows = list(
        attempts.values_list("started_at", F("finished_at") - F("started_at"), "error_kind", "job")[:WINDOW_JOBS]
    )
    with_warnings = Job.objects.filter(pk__in=[job_id for *_, job_id in rows]).exclude(warnings=[])
    codes = {pk: get_codes(warnings) for pk, warnings in with_warnings.values_list("pk", "warnings")}
    return [
        (at, LiveAttempt(duration.total_seconds(), bool(kind), not kind and NOT_SETTLED in codes.get(job_id, ())))
        for at, duration, kind, job_id in rows
    ]


def _get_finished_attempts(
    canary: Canary, release_id: int, since: datetime | Combinable, **where: list[Host]
) -> QuerySet[Attempt]:
    """Return a release's finished attempts for the canary's class, the latest first.

    Attempts have no index by release, so they are filtered by the release's groups and the time when those were open.
    Otherwise finding a few would scan all of the class's attempts back to `since`.
    """
    groups = Group.objects.filter(release=release_id, host__region=canary.region_id, **where)
    groups = groups.filter(Q(closed_at=None) | Q(closed_at__gte=since))
    is_open = Exists(groups.exclude(state=GroupState.CLOSED))
    until = Case(When(is_open, then=Now()), default=Subquery(groups.order_by("-closed_at").values("closed_at")[:1]))
    ended = Attempt.objects.filter(counts_for=canary.workload_class_id, group__in=groups)
    ended = ended.filter(started_at__gte=since, started_at__lte=until)
    # Jobs that were cancelled or stopped by policy say nothing about the browser.
    ended = ended.exclude(finished_at=None).exclude(error_code="cancelled").exclude(error_kind="policy")
    return ended.order_by("-started_at")


def get_figures(canary: Canary) -> LiveFigures:
    if canary.state != CanaryState.RUNNING:
        return LiveFigures.model_validate(canary.figures)
    get_candidate_attempts = partial(_get_finished_attempts, canary, canary.release_id, canary.created_at)
    candidate_attempts = _read_latest(get_candidate_attempts())
    baseline_attempts = _read_latest(_get_finished_attempts(canary, canary.baseline_id, Now() - _MAX_LOOKBACK))
    since = candidate_attempts[-1][0] if candidate_attempts else canary.created_at
    # Use baseline jobs from the same period if there are enough, so that a site's bad hour affects both alike.
    concurrent = [attempt for at, attempt in baseline_attempts if at >= since]
    baseline = concurrent if len(concurrent) >= _MIN_CONCURRENT_JOBS else [attempt for _, attempt in baseline_attempts]
    figures = canary_threshold.evaluate(baseline, [attempt for _, attempt in candidate_attempts], canary.threshold)
    by_shape = defaultdict(list)
    for host in canary.hosts.all():
        by_shape[host.shape].append(host)
        if host.shortage == Shortage.MEMORY and get_candidate_attempts(host__in=[host])[:1]:
            figures.crossed = figures.crossed or f"Its host {host} ran short of memory."
    for shape, hosts in by_shape.items():
        # Only successes count. Jobs that fail on both releases, as when the site is down, are no evidence.
        succeeded = get_candidate_attempts(host__in=hosts).filter(error_kind="")
        figures.jobs_by_shape[shape] = len(succeeded.values_list("pk")[:WINDOW_JOBS])
    groups = Group.objects.filter(host__in=canary.hosts.all(), release=canary.release_id, reservation=None)
    latest = groups.filter(created_at__gte=canary.created_at).exclude(started_at=None).order_by("-pk")[:2]
    if [group.reason for group in latest] == ["launch_failed"] * 2:
        figures.crossed = f"Its browser does not start. {latest[0].detail}".strip()
    return figures

"""A route's fleet-wide ceilings."""

from datetime import timedelta

from django.db.models.functions import Now

from apps.jobs.models import Attempt, Lease
from apps.policies.models import Route


def is_reached(route: Route) -> bool:
    """Exact only while the route's row is locked."""
    if (
        route.max_jobs is not None
        and Lease.objects.filter(ended_at=None, attempt__route=route).exclude(attempt__counts_for=None).count()
        >= route.max_jobs
    ):
        return True
    if route.max_starts_per_minute is None:
        return False
    starts = Attempt.objects.filter(route=route, started_at__gt=Now() - timedelta(minutes=1))
    return starts.exclude(counts_for=None).count() >= route.max_starts_per_minute

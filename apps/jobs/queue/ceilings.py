"""Ceilings: the fleet-wide maximums of running jobs for a route or a class, and of a route's starts per minute."""

import math
from datetime import timedelta

from django.db.models.functions import Now

from apps.jobs.models import Attempt, Lease
from apps.policies.models import Route


def is_route_at_ceiling(route: Route) -> bool:
    """Return true if the route may start no more jobs. This is exact only while its row is locked."""
    if route.max_jobs is not None:
        running = Lease.objects.filter(ended_at=None, attempt__route=route).exclude(attempt__counts_for=None)
        if running.count() >= route.max_jobs:
            return True
    return count_starts_left(route) == 0


def is_class_at_ceiling(class_id: int, ceiling: int | None) -> bool:
    """Return true if the class may start no more jobs. This is exact only under the class's advisory lock."""
    return ceiling is not None and Lease.objects.filter(ended_at=None, attempt__counts_for=class_id).count() >= ceiling


def count_starts_left(route: Route) -> float:
    if route.max_starts_per_minute is None:
        return math.inf
    starts = Attempt.objects.filter(route=route, started_at__gt=Now() - timedelta(minutes=1))
    return max(0, route.max_starts_per_minute - starts.exclude(counts_for=None).count())

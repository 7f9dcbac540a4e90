"""Recent attempt and connection statistics for each route."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta

from django.db.models import Count, FloatField, Sum
from django.db.models.fields.json import KT
from django.db.models.functions import Cast, Now

from apps.jobs.models import Attempt
from apps.policies.models import Route

WINDOWS = {"hour": timedelta(hours=1), "day": timedelta(days=1)}
_TRAFFIC_FIELDS = ("connected", "failed", "denied", "connect_ms")


@dataclass
class RouteStats:
    """The attempts that started within a window and have ended."""

    attempts: int = 0
    succeeded: int = 0
    errors: dict[str, int] = field(default_factory=dict)
    """By the kind of error."""
    connections: int = 0
    connections_failed: int = 0
    connections_denied: int = 0
    mean_connect_ms: float | None = None


def get_by_route(window: timedelta, routes: Iterable[Route]) -> dict[int, RouteStats]:
    """Return the statistics of each route by its id, in one query."""
    stats = {route.pk: RouteStats() for route in routes}
    connect_ms = dict.fromkeys(stats, 0.0)
    ended = Attempt.objects.filter(route__in=stats, started_at__gte=Now() - window, finished_at__isnull=False)
    ended = ended.exclude(counts_for=None)  # trial jobs
    sums = {name: Sum(Cast(KT(f"traffic__{name}"), FloatField()), default=0.0) for name in _TRAFFIC_FIELDS}
    for row in ended.values("route", "error_kind").annotate(attempts=Count("*"), **sums).order_by("error_kind"):
        total = stats[row["route"]]
        total.attempts += row["attempts"]
        if row["error_kind"]:
            total.errors[row["error_kind"]] = row["attempts"]
        else:
            total.succeeded = row["attempts"]
        total.connections += int(row["connected"])
        total.connections_failed += int(row["failed"])
        total.connections_denied += int(row["denied"])
        connect_ms[row["route"]] += row["connect_ms"]
        if total.connections:
            total.mean_connect_ms = round(connect_ms[row["route"]] / total.connections, 1)
    return stats


def get_by_window(route: Route) -> dict[str, RouteStats]:
    return {name: get_by_route(window, [route])[route.pk] for name, window in WINDOWS.items()}

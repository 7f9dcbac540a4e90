"""Pages for regions and routes, with each route's recent outcomes."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.functions import Now

from apps.configuration.entries.registry import ENTRY_KINDS
from apps.console.components import cells
from apps.console.components.changelist import name_filter
from apps.console.entry_forms.base import RouteForm
from apps.console.pages.base_admin import get_admin
from apps.console.pages.entry_admin import EntryAdmin
from apps.core.rendering.sections import Row, Section, Table
from apps.fleet.models import Host
from apps.jobs import route_stats
from apps.jobs.models import Attempt
from apps.jobs.route_stats import RouteStats
from apps.policies.models import Region, Route

_MAX_ATTEMPTS = 5000
_UNSET_LABELS = {
    "max_jobs": "No limit",
    "max_starts_per_minute": "No limit",
    "allow_private": "None",
    "allow": "Any public address",
    "deny": "None",
    "proxy": "Direct",
}


def _format_connect_time(stats: RouteStats) -> str:
    return cells.NOTHING if stats.mean_connect_ms is None else f"{stats.mean_connect_ms:g} ms"


def _clamp_window(route: Route, window: timedelta) -> timedelta:
    """Shorten a window to the latest `_MAX_ATTEMPTS` attempts, because a busy route's day is too many rows to read."""
    reach: timedelta | None = vars(route)["reach"]
    return min(window, reach) if reach else window


def _clamped_note(span: timedelta, window: timedelta) -> str:
    return f"only the last {cells.format_duration(span.total_seconds())}" if span < window else ""


class RegionAdmin(EntryAdmin):
    kind = ENTRY_KINDS["regions"]
    layout = {"Region": {}}
    list_display = ["name", "its_routes", "its_hosts"]
    empty_message = "A region is a place where hosts run. An admin can add one."
    watches = "region route host"

    def get_rows(self) -> QuerySet[Region]:
        return super().get_rows().prefetch_related("routes", "hosts")

    @admin.display(description="Routes")
    def its_routes(self, region: Region) -> str:
        return cells.wrapped(cells.links(region.routes.all()))

    @admin.display(description="Hosts")
    def its_hosts(self, region: Region) -> int:
        return len(region.hosts.all())

    def get_related_sections(self, user: User, region: Region) -> Iterator[Section]:
        routes, hosts = get_admin(Route), get_admin(Host)
        empty = "No route leads out of this region, so no job can run here. An admin can add one."
        yield routes.build_table("Routes", routes.get_rows().filter(region=region), empty=empty, without=["region"])
        empty = f"No host has joined. Start one with: loadline worker --host NAME --region {region}"
        yield hosts.build_table("Hosts", hosts.get_rows().filter(region=region).order_by("name"), empty=empty)


class RouteAdmin(EntryAdmin):
    kind = ENTRY_KINDS["routes"]
    entry_form = RouteForm
    layout = {
        "Route": {"region": "Region", "max_jobs": "Most jobs at once", "max_starts_per_minute": "Most starts a minute"},
        "Destinations": {"allow_private": "Private, and allowed", "allow": "Allow only", "deny": "Deny"},
        "Proxy": {"proxy": "Proxy", "proxy_resolves": "The proxy resolves names"},
    }
    immutable_fields = ("region",)
    extra_help = {"allow_private": "Such as `localhost:3000`, `10.2.0.0/16` or `wiki.corp.example`."}
    list_display = ["name", "region", "way_out", "private", "last_hour", "connect_time"]
    list_filter = [name_filter("region", Region)]
    empty_message = "A route is a region's way out. An admin can add one."
    watches = "route clock"
    """Not `job`: the statistics read thousands of attempts, which is too slow to repeat after every job."""

    def _format_value(self, path: str, value: Any) -> str:
        return _UNSET_LABELS[path] if path in _UNSET_LABELS and not value else super()._format_value(path, value)

    def get_rows(self) -> QuerySet[Route]:
        latest = Attempt.objects.filter(route=OuterRef("pk"), started_at__gte=Now() - max(route_stats.WINDOWS.values()))
        edge = latest.order_by("-started_at").values("started_at")[_MAX_ATTEMPTS : _MAX_ATTEMPTS + 1]
        rows: QuerySet[Route] = super().get_rows().annotate(reach=Now() - Subquery(edge))
        return rows

    def prepare_rows(self, routes: Sequence[Route]) -> None:
        hour = route_stats.WINDOWS["hour"]
        for span in {_clamp_window(route, hour) for route in routes}:
            same_span = [route for route in routes if _clamp_window(route, hour) == span]
            stats = route_stats.get_by_route(span, same_span)
            for route in same_span:
                vars(route).update(stats=stats[route.pk], part=_clamped_note(span, hour))

    def way_out(self, route: Route) -> str:
        return route.proxy_address or "Direct"

    @admin.display(description="Private destinations")
    def private(self, route: Route) -> int:
        return len(route.allow_private)

    @admin.display(description="Attempts, last hour")
    def last_hour(self, route: Route) -> str:
        stats = vars(route)["stats"]
        outcome = f"{stats.succeeded} of {stats.attempts} succeeded"
        return cells.with_note(outcome, vars(route)["part"]) if stats.attempts else cells.NOTHING

    @admin.display(description="Mean connect time")
    def connect_time(self, route: Route) -> str:
        return _format_connect_time(vars(route)["stats"])

    def get_related_sections(self, user: User, route: Route) -> Iterator[Section]:
        headings = ["Last", "Attempts", "Succeeded", "Errors", "Connections", "Failed", "Denied", "Mean connect time"]
        rows = []
        for name, window in route_stats.WINDOWS.items():
            stats = route_stats.get_by_route(span := _clamp_window(route, window), [route])[route.pk]
            attempts = [stats.attempts, stats.succeeded, cells.pairs(stats.errors.items()) or cells.NOTHING]
            connections = [
                stats.connections,
                stats.connections_failed,
                stats.connections_denied,
                _format_connect_time(stats),
            ]
            rows.append(Row(name, [cells.with_note(name, _clamped_note(span, window)), *attempts, *connections]))
        yield Table("Outcomes", headings, rows)

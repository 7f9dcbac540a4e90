"""Pages for regions and routes, with each route's recent outcomes."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from django import forms
from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import Model, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Now
from django.http import HttpRequest

from apps.configuration.entries.fields import MASK, FlatValues
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.console.components import cells
from apps.console.components.changelist import name_filter
from apps.console.components.forms import secret_field
from apps.console.entry_forms.base import EntryForm, EntryFormConfig
from apps.console.pages.base_admin import related_table
from apps.console.pages.entry_admin import EntryAdmin
from apps.console.pages.row_types import RouteRow
from apps.core.errors import Invalid
from apps.core.rendering.sections import Row, Section, Table
from apps.egress.proxy_url import parse_proxy
from apps.egress.tls import trusted_cas
from apps.fleet.models import Host
from apps.jobs import route_stats
from apps.jobs.models import Attempt
from apps.jobs.route_stats import RouteStats
from apps.policies.models import Region, Route

_HOUR = route_stats.WINDOWS["hour"]
_MAX_ATTEMPTS = 5000
_UNSET_LABELS = {
    "max_jobs": "No limit",
    "max_starts_per_minute": "No limit",
    "allow_private": "None",
    "allow": "Any public address",
    "deny": "None",
    "proxy": "Direct",
    "trusted_cas": "Only the public authorities",
}


def _format_connect_time(stats: RouteStats) -> str:
    return cells.NOTHING if stats.mean_connect_ms is None else f"{stats.mean_connect_ms:g} ms"


def _clamp_window(route: RouteRow, window: timedelta) -> timedelta:
    """Shorten a window to the latest `_MAX_ATTEMPTS` attempts, because a busy route's day is too many rows to read."""
    return min(window, route.max_window) if route.max_window else window


def _clamped_note(route: RouteRow, window: timedelta) -> str:
    span = _clamp_window(route, window)
    return f"only the last {cells.duration(span.total_seconds())}" if span < window else ""


class CertificatesField(forms.CharField):
    widget = forms.Textarea({"rows": 8, "spellcheck": "false", "placeholder": "-----BEGIN CERTIFICATE-----"})

    def has_changed(self, initial: str | None, data: str | None) -> bool:
        return (initial or "").split() != (data or "").split()  # a browser submits line breaks as CRLF


class RouteForm(EntryForm):
    """A route's form, with separate fields for the proxy's credentials so that a password needs no URL escaping."""

    def __init__(self, request: HttpRequest, config: EntryFormConfig, row: Model | None) -> None:
        super().__init__(request, config, row)
        self.fields["proxy_user"] = forms.CharField(label="Proxy user", required=False)
        self.fields["proxy_user"].widget.attrs["autocomplete"] = "off"
        self.fields["proxy_password"] = secret_field(
            "Proxy password", required=False, help_text="Stored encrypted, and never shown."
        )
        self.layout["Proxy"][1:1] = ["proxy_user", "proxy_password"]
        self.fields["trusted_cas"] = CertificatesField(
            label=self.fields["trusted_cas"].label, help_text=self.fields["trusted_cas"].help_text, required=False
        )

    def get_changes(self) -> FlatValues:
        url, user, password = (self.cleaned_data[name] for name in ("proxy", "proxy_user", "proxy_password"))
        if not (user or password):
            return super().get_changes()
        if not (user and password):
            raise Invalid("Give both a user and a password, or neither.", "proxy_password")
        credentials = f"{quote(user, safe='')}:{quote(password, safe='')}"
        return super().get_changes() | {"proxy": url.replace(f"{MASK}@", "").replace("://", f"://{credentials}@", 1)}

    def clear_secrets(self) -> None:
        data: Any = self.data
        if trusted_cas.has_private_key(data.get("trusted_cas", "")):
            data["trusted_cas"] = self.initial.get("trusted_cas", "")
        typed = data.get("proxy", "").strip()
        if not typed or typed == self.initial.get("proxy"):
            return
        try:
            proxy = parse_proxy(typed)
        except ValueError:
            # An unparsable URL may contain a password anywhere. Keep a stub, because saving an empty one would make the
            # route direct.
            data["proxy"] = "http://"
            return
        if proxy.password:
            data["proxy"], data["proxy_user"] = proxy.address, proxy.username


class RegionAdmin(EntryAdmin):
    kind = ENTRY_KINDS["regions"]
    layout = {"Region": {}}
    list_display = ["name", "routes", "hosts"]
    empty_message = "A region is a place where hosts run. An admin can add one."
    watches = "region route host"

    def get_rows(self) -> QuerySet[Region]:
        return super().get_rows().prefetch_related("routes", "hosts")

    def routes(self, region: Region) -> str:
        return cells.wrapped(cells.links(region.routes.all()))

    def hosts(self, region: Region) -> int:
        return len(region.hosts.all())

    def get_related_sections(self, user: User, region: Region) -> Iterator[Section]:
        empty = "No route leads out of this region, so no job can run here. An admin can add one."
        yield related_table(Route, "Routes", Q(region=region), empty=empty, without=["region"])
        empty = f"No host has joined. Start one with: loadline worker --host NAME --region {region}"
        yield related_table(Host, "Hosts", Q(region=region), empty=empty)


class RouteAdmin(EntryAdmin):
    kind = ENTRY_KINDS["routes"]
    entry_form = RouteForm
    layout = {
        "Route": {"region": "Region", "max_jobs": "Most jobs at once", "max_starts_per_minute": "Most starts a minute"},
        "Destinations": {"allow_private": "Private, and allowed", "allow": "Allow only", "deny": "Deny"},
        "Proxy": {"proxy": "Proxy", "proxy_resolves": "The proxy resolves names"},
        "Certificate authorities": {"trusted_cas": "Trusted CAs"},
    }
    immutable_fields = ("region",)
    extra_help = {"allow_private": "Such as `localhost:3000`, `10.2.0.0/16` or `wiki.corp.example`."}
    list_display = ["name", "region", "way_out", "private_destinations", "last_hour", "mean_connect_time"]
    list_filter = [name_filter("region", Region)]
    empty_message = "A route is a region's way out. An admin can add one."
    watches = "route clock"
    """Not `job`: the statistics read thousands of attempts, which is too slow to repeat after every job."""

    def _format_value(self, path: str, value: Any) -> str:
        return _UNSET_LABELS[path] if path in _UNSET_LABELS and not value else super()._format_value(path, value)

    def get_rows(self) -> QuerySet[Route]:
        latest = Attempt.objects.filter(route=OuterRef("pk"), started_at__gte=Now() - max(route_stats.WINDOWS.values()))
        edge = latest.order_by("-started_at").values("started_at")[_MAX_ATTEMPTS : _MAX_ATTEMPTS + 1]
        rows: QuerySet[Route] = super().get_rows().annotate(max_window=Now() - Subquery(edge))
        return rows

    def prepare_rows(self, routes: Sequence[RouteRow]) -> None:
        for span in {_clamp_window(route, _HOUR) for route in routes}:
            same_span = [route for route in routes if _clamp_window(route, _HOUR) == span]
            stats = route_stats.get_by_route(span, same_span)
            for route in same_span:
                route.last_hour = stats[route.pk]

    def way_out(self, route: Route) -> str:
        return route.proxy_address or "Direct"

    def private_destinations(self, route: Route) -> int:
        return len(route.allow_private)

    @admin.display(description="Attempts, last hour")
    def last_hour(self, route: RouteRow) -> str:
        stats = route.last_hour
        outcome = f"{stats.succeeded} of {stats.attempts} succeeded"
        return cells.with_note(outcome, _clamped_note(route, _HOUR)) if stats.attempts else cells.NOTHING

    def mean_connect_time(self, route: RouteRow) -> str:
        return _format_connect_time(route.last_hour)

    def get_related_sections(self, user: User, route: RouteRow) -> Iterator[Section]:
        headings = ["Last", "Attempts", "Succeeded", "Errors", "Connections", "Failed", "Denied", "Mean connect time"]
        rows = []
        for name, window in route_stats.WINDOWS.items():
            stats = route_stats.get_by_route(_clamp_window(route, window), [route])[route.pk]
            attempts = [stats.attempts, stats.succeeded, cells.pairs(stats.errors.items()) or cells.NOTHING]
            connections = [stats.connections, stats.connections_failed, stats.connections_denied]
            period = cells.with_note(name, _clamped_note(route, window))
            rows.append(Row(name, [period, *attempts, *connections, _format_connect_time(stats)]))
        yield Table("Outcomes", headings, rows)

"""The base admin and helpers for comparisons, canaries and promotions."""

from django.contrib import admin

from apps.capacity.reports.sections import format_percent
from apps.console.components import cells
from apps.console.components.changelist import CLASS_FILTER, name_filter
from apps.console.pages.base_admin import ConsoleAdmin
from apps.policies.models import Region, Release
from apps.rollouts.models import ReleaseRecord, Threshold
from apps.rollouts.releases.active_release import ClassRegion

FILTERS = [CLASS_FILTER, name_filter("region", Region), name_filter("release", Release)]
STALE_EVIDENCE_EVENTS = "class profile route isolation_policy release host"
"""The event types that can make evidence stale."""


def get_place(row: ReleaseRecord) -> ClassRegion:
    return ClassRegion(row.workload_class, row.region)


def place_links(place: ClassRegion) -> str:
    return cells.spaced(cells.link(place.workload_class), "in", cells.link(place.region))


def form_url(release: Release, view: str, place: ClassRegion) -> str:
    """Return the URL of a release's form for one class and region. Without the query, it acts on every class."""
    return cells.with_query(cells.object_url(release, view), {"class": place.workload_class, "region": place.region})


def describe_threshold(threshold: Threshold) -> str:
    slowdown = format_percent(threshold.slowdown)
    return f"{threshold.failure_rise * 100:g} points more failures, or a p95 {slowdown} longer"


class RolloutAdmin(ConsoleAdmin):
    list_select_related = ["workload_class", "region", "release", "baseline", "actor"]

    def number(self, row: ReleaseRecord) -> str:
        return cells.link(row)

    @admin.display(description="Class")
    def place(self, row: ReleaseRecord) -> str:
        return place_links(get_place(row))

    @admin.display(description="Baseline → release")
    def change(self, row: ReleaseRecord) -> str:
        return cells.joined([cells.link(row.baseline), cells.link(row.release)], " → ")

    def started(self, row: ReleaseRecord) -> str:
        return cells.with_note(cells.link(row.actor), cells.timestamp(row.created_at))

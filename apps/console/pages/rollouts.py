"""What the pages of comparisons, canaries and promotions have in common."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet

from apps.capacity.exhibits import percent
from apps.console import cells
from apps.console.listing import by_name
from apps.console.pages.base import Page
from apps.policies.models import Region, Release, WorkloadClass
from apps.rollouts.models import OfRelease
from apps.rollouts.standing import Place
from apps.rollouts.threshold import Threshold

FILTERS = [by_name("class", WorkloadClass, "workload_class"), by_name("region", Region), by_name("release", Release)]
STALE_AFTER = "class profile route isolation_policy release host"
"""The types of event that can make evidence stale."""


def place_of(row: OfRelease) -> Place:
    return Place(row.workload_class, row.region)


def place_links(place: Place) -> str:
    return cells.joined([cells.link(place.workload_class), "in", cells.link(place.region)], " ")


def form_url(release: Release, view: str, place: Place) -> str:
    """Without a place, these forms are for every class."""
    return cells.asking(cells.url_of(release, view), {"class": place.workload_class, "region": place.region})


def threshold_in_words(threshold: Threshold) -> str:
    return f"{threshold.failure_rise * 100:g} points more failures, or a p95 {percent(threshold.slowdown)} longer"


class OfReleasePage(Page):
    ordering = ["-id"]

    def rows(self) -> QuerySet[Any]:
        return super().rows().select_related("workload_class", "region", "release", "baseline", "actor")

    def number(self, row: OfRelease) -> str:
        return cells.link(row)

    @admin.display(description="Class")
    def place(self, row: OfRelease) -> str:
        return place_links(place_of(row))

    @admin.display(description="Baseline → release")
    def change(self, row: OfRelease) -> str:
        return cells.joined([cells.link(row.baseline), cells.link(row.release)], " → ")

    def started(self, row: OfRelease) -> str:
        return cells.noted(cells.link(row.actor), cells.moment(row.created_at))

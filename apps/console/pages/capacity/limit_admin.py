"""The pages of stored limits, and the form that lowers a class's limits."""

from collections.abc import Iterator, Mapping
from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery
from django.forms import model_to_dict
from django.http import HttpRequest, HttpResponse

from apps.capacity import conditions
from apps.capacity.limits import services as limit_services
from apps.capacity.limits.services import LimitSettings
from apps.capacity.models import LimitRequest, Staleness
from apps.capacity.reports.sections import build_stale_banner, describe_limit, format_percent
from apps.console.components import cells
from apps.console.components.changelist import CLASS_FILTER, condition_filter, name_filter
from apps.console.components.forms import ConsoleForm, handle_form, reason_field
from apps.console.components.rendering import get_user
from apps.console.pages.base_admin import ConsoleAdmin, get_admin, redirect_to
from apps.console.pages.row_types import LimitRow
from apps.core.rendering.sections import NOTHING, Banner, Button, Facts, Section
from apps.core.states import Colour
from apps.fleet.models import Limit, LimitBasis, MarginAction
from apps.policies.models import ClassRelease, Region, Release, ReleaseState, WorkloadClass

_RELEASE_LEFT = ClassRelease.objects.filter(
    **{name: OuterRef(name) for name in ("workload_class", "region", "release")},
    state__in=[ReleaseState.RETIRED, ReleaseState.ROLLED_BACK],
)
IN_USE = Q(~Exists(_RELEASE_LEFT), ended_at=None)
"""Excludes the limits of a release that the class has left. Those are kept for a rollback, and need no action."""
STALE = IN_USE & Q(basis=LimitBasis.STALE)


def build_limit_facts(limit: Mapping[str, Any]) -> dict[str, object]:
    action, threshold = limit["on_margin_lost"], limit["emergency_memory"]
    return {
        "Limit per host": limit["per_host"],
        "Limit per group": limit["per_group"],
        "Ceiling for the whole fleet": limit["ceiling"] or "none",
        "Emergency threshold": f"{format_percent(threshold)} of memory free" if threshold else "the host's own",
        "When the margin is lost": MarginAction(action).label if action else "The host starts no new job",
    }


def render_decider(limit_request: LimitRequest | None) -> str:
    if limit_request is None or limit_request.decided_at is None:
        return NOTHING
    own = [cells.label("Own approval")] if limit_request.is_own_approval else []
    decider = cells.spaced(cells.link(limit_request.decided_by), *own)
    return cells.stacked([decider, cells.note(cells.timestamp(limit_request.decided_at))])


def _get_request(limit: Limit) -> LimitRequest | None:
    return getattr(limit, "request", None)


def refresh_staleness(limit: LimitRow) -> list[Banner]:
    """Update the instance's basis, since the stored one lags by seconds, and return a banner if it is stale."""
    if limit.ended_at or limit.is_left or not (limit_request := _get_request(limit)):
        return []
    changes = conditions.find_changes(limit_request.measurement)
    limit.basis = LimitBasis.STALE if changes else LimitBasis.APPROVED
    limit.causes = sorted({change.cause for change in changes})
    title = f"The limit of {limit.per_host} per host, from measurement {limit_request.measurement_id}, is stale"
    return list(build_stale_banner(changes, title, "It stays in force until another is approved."))


class LowerLimitForm(ConsoleForm):
    per_host = forms.IntegerField(label="Limit per host", required=False)
    per_group = forms.IntegerField(label="Limit per group", required=False)
    ceiling = forms.IntegerField(label="Ceiling for the whole fleet", required=False)
    reason = reason_field()


def lower_limit_view(request: HttpRequest, workload_class: WorkloadClass) -> HttpResponse:
    limit_services.require_can_request(get_user(request), workload_class)

    def act(form: LowerLimitForm) -> HttpResponse:
        lowered = limit_services.lower_limits(get_user(request), workload_class, **form.cleaned_data)
        descriptions = dict.fromkeys(map(describe_limit, lowered))
        return redirect_to(request, workload_class, f"Lowered to {'; '.join(descriptions)}.")

    in_force = limit_services.get_limits_in_force().filter(workload_class=workload_class).order_by("id")
    described = "; ".join(map(describe_limit, in_force))
    notice = Banner(
        f"Lower the limit of the class {workload_class}?",
        "It takes effect at once, on every host, and running jobs finish. What you leave empty stays as it is.\n"
        "Raising it again takes current evidence and an approval.",
        Colour.WARNING,
        f"In force now: {described or 'the provisional limit of each host'}.",
    )
    form, crumbs = LowerLimitForm(request), get_admin(WorkloadClass).crumbs(workload_class)
    return handle_form(request, form, act, title="Lower the limit", button="Lower", crumbs=crumbs, notice=notice)


class CapacityAdmin(ConsoleAdmin):
    """The base of the pages of measurements, limit requests and limits, which all begin with measuring a class."""

    def get_list_buttons(self, user: User) -> Iterator[Button]:
        yield Button("Choose a class to measure", cells.url(WorkloadClass))


class LimitAdmin(CapacityAdmin):
    list_display = ["limit", "status", "workload_class", "hosts", "release", "approved"]
    list_filter = [
        condition_filter("state", {"in_force": Q(ended_at=None), "stale": STALE, "ended": Q(ended_at__isnull=False)}),
        CLASS_FILTER,
        name_filter("region", Region),
        name_filter("release", Release),
    ]
    empty_message = "No limit has been approved, so each host's provisional one applies. Measure a class on its page."
    watches = "limit_request measurement class"

    def get_rows(self) -> QuerySet[LimitRow]:
        staleness = Staleness.objects.filter(measurement=OuterRef("request__measurement"))
        rows = Limit.objects.select_related("workload_class", "region", "release", "request__decided_by")
        return rows.annotate(causes=Subquery(staleness.values("causes")), is_left=Exists(_RELEASE_LEFT))

    def limit(self, limit: Limit) -> str:
        return cells.link(limit, describe_limit(limit))

    @admin.display(description="Basis")
    def status(self, limit: LimitRow) -> str:
        if limit.ended_at:
            return cells.label("Ended")
        if limit.is_left:
            return cells.stacked([cells.label("Not in use"), cells.note("the class has left the release")])
        causes = ", ".join(limit.causes or ()).replace("_", " ")
        note = "lowered" if limit.basis == LimitBasis.PROVISIONAL else causes and f"changed: {causes}"
        return cells.stacked([cells.state(LimitBasis(limit.basis)), cells.note(note)])

    @admin.display(description="Region and shape")
    def hosts(self, limit: Limit) -> str:
        return cells.stacked([cells.link(limit.region), cells.note(limit.shape or "any shape")])

    def approved(self, limit: Limit) -> str:
        return render_decider(_get_request(limit))

    def get_sections(self, user: User, limit: LimitRow) -> Iterator[Section]:
        yield from refresh_staleness(limit)
        limit_request = _get_request(limit)
        recommended = limit_request.measurement.evidence.recommendation if limit_request else None
        approved = limit_request and recommended and (LimitSettings.from_row(limit_request), recommended.ceiling)
        is_lowered = approved and approved != (LimitSettings.from_row(limit), limit.ceiling)
        facts = {
            "Basis": self.status(limit),
            "Class": cells.link(limit.workload_class),
            "Region and shape": self.hosts(limit),
            "Release": cells.link(limit.release),
            **build_limit_facts(model_to_dict(limit)),
            "Share of a host, beside other classes": f"1/{limit.carried} for each job" if limit.carried else NOTHING,
            "Approved": self.approved(limit),
            "Request": cells.link(limit_request),
            "Evidence": cells.link(limit_request.measurement if limit_request else None),
            "Ended": cells.timestamp(limit.ended_at),
        }
        footer = "It has been lowered since it was approved. The class's history says by whom." if is_lowered else ""
        yield Facts("Limit", facts, footer)

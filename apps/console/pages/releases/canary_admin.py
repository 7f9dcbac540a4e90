"""Canary pages, with the canary's live metrics beside those of the active release."""

from collections.abc import Iterator

from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.capacity.reports.sections import format_percent
from apps.console.components import cells
from apps.console.components.changelist import state_filter
from apps.console.components.forms import ReasonForm
from apps.console.components.rendering import get_user
from apps.console.pages.base_admin import handle_action
from apps.console.pages.event_admin import history_table
from apps.console.pages.releases.gate_steps import lazy_empty_message
from apps.console.pages.releases.rollout_base import FILTERS, RolloutAdmin, describe_threshold, get_place
from apps.core.rendering.sections import Banner, Button, Facts, Row, Section, Table
from apps.core.states import Colour
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.evidence import LiveFigures, Traffic
from apps.rollouts.models import Canary, CanaryState
from apps.rollouts.promotion import canaries, canary_metrics, gate


def _traffic_column(traffic: Traffic) -> list[object]:
    share = f"({format_percent(traffic.failed / traffic.jobs)})" if traffic.jobs else ""
    failed = cells.with_note(traffic.failed, share)
    return [traffic.jobs, failed, traffic.unsettled, cells.duration(traffic.p50_s), cells.duration(traffic.p95_s)]


def _figures_table(canary: Canary, figures: LiveFigures) -> Table:
    slowdown = cells.with_note(f"{format_percent(canary.slowdown)} longer", f"(jobs past that: {figures.slow})")
    rise = f"{canary.failure_rise * 100:g} points more"
    allowed = ["", rise, rise, "", slowdown]
    baseline, candidate = _traffic_column(figures.baseline), _traffic_column(figures.candidate)
    lines = zip(["Jobs", "Failed", "Did not settle", "p50", "p95"], baseline, candidate, allowed, strict=True)
    headings = ["", f"Baseline: {canary.baseline}", f"Canary: {canary.release}", "Rollback threshold"]
    title = "Live figures" if canary.state == CanaryState.RUNNING else "Figures when it ended"
    window = canary_metrics.WINDOW_JOBS
    footer = f"Of each release's latest {window} jobs. It is rolled back only for more than chance explains."
    return Table(title, headings, [Row(line[0], line) for line in lines], footer=footer)


def _status_banner(canary: Canary, figures: LiveFigures) -> Banner:
    if (state := CanaryState(canary.state)) != CanaryState.RUNNING:
        return Banner(str(state.label), canary.why, state.colour)
    if figures.crossed:
        return Banner("It is past its threshold, and is about to be drained", figures.crossed, Colour.DANGER)
    if not figures.candidate.jobs:
        return Banner("Running", "No live job has ended on it yet.", Colour.INFO)
    if figures.is_within:
        return Banner("Running", "Its figures are within the threshold.", Colour.SUCCESS)
    return Banner("Running", "Its figures are beyond the threshold, but that could still be chance.", Colour.WARNING)


class CanaryAdmin(RolloutAdmin):
    list_display = ["number", "state", "place", "change", "started"]
    list_filter = [state_filter(CanaryState), *FILTERS]
    empty_message = lazy_empty_message("A canary gives a candidate a few groups beside the active release.")
    watches = "canary"

    def state(self, canary: Canary) -> str:
        return cells.with_note(cells.state(CanaryState(canary.state)), "for evidence" if canary.for_evidence else "")

    def get_watches(self, canary: Canary) -> str:
        return f"canary:{canary.pk}" + (" job" if canary.state == CanaryState.RUNNING else "")

    def get_sections(self, user: User, canary: Canary) -> Iterator[Section]:
        figures = canary_metrics.get_figures(canary)
        yield _status_banner(canary, figures)
        facts = {
            "State": self.state(canary),
            "Class": self.place(canary),
            "Baseline → release": self.change(canary),
            "Hosts, with one group each": cells.links(canary.hosts.order_by("name")),
            "Rollback threshold": describe_threshold(canary.threshold),
            "Started": self.started(canary),
            "Reason": cells.plain(canary.reason),
            "Ended": cells.timestamp(canary.finished_at),
        }
        if canary.for_evidence:
            facts["Live jobs as evidence"] = cells.stacked(
                cells.with_note(cells.meter(done, gate.MIN_LIVE_JOBS), shape)
                for shape, done in figures.jobs_by_shape.items()
            )
        yield Facts("Canary", facts)
        yield _figures_table(canary, figures)
        yield history_table("canary", canary.pk)

    def get_buttons(self, user: User, canary: Canary) -> Iterator[Button]:
        if canary.state == CanaryState.RUNNING and rollout_permissions.can_undo(user, canary.workload_class):
            yield Button("Stop the canary", cells.object_url(canary, "stop"), style="danger")
        yield Button("The release's next step", cells.object_url(canary.release))

    def get_extra_urls(self) -> list[URLPattern]:
        return [self.path("<pk>/stop/", "stop", self.stop)]

    def stop(self, request: HttpRequest, canary: Canary) -> HttpResponse:
        rollout_permissions.require_can_stop(get_user(request), canary)
        text = f"Its groups finish their jobs, and all new jobs of {get_place(canary)} run on “{canary.baseline}”."
        note = "Its live jobs no longer count as evidence." if canary.for_evidence else "The evidence stays as it is."
        notice = Banner(f"Stop the canary of “{canary.release}”?", text, Colour.WARNING, note)
        page = {"title": "Stop", "button": "Stop the canary", "notice": notice}
        return handle_action(request, canary, ReasonForm(request), canaries.stop, **page)

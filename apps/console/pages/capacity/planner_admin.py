"""The planner's pages: a capacity plan, the hosts that are needed now, and scheduled peaks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from django.contrib import admin
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.capacity.planner import autoscaling, host_removal, peaks, plans
from apps.capacity.planner.arithmetic import CapacityPlan, format_number, format_roughly
from apps.console.components import cells
from apps.console.components.changelist import CLASS_FILTER, name_filter
from apps.console.components.forms import ReasonForm, handle_form, render_form
from apps.console.components.rendering import get_user
from apps.console.pages import event_admin
from apps.console.pages.base_admin import READ_METHODS, ConsoleAdmin, handle_action, redirect_to
from apps.console.pages.capacity.planner_forms import PeakForm, PlanForm, QueryForm, ScalingForm
from apps.console.pages.row_types import PeakRow
from apps.core.rendering.formats import pluralize
from apps.core.rendering.sections import Banner, Button, Facts, Highlight, Row, Section, Table
from apps.core.states import Colour, Mode
from apps.fleet.models import Host, Peak
from apps.policies import permissions
from apps.policies.models import Region

_VERDICTS = {
    "short": Highlight("Will not hold", Colour.DANGER),
    "no reserve": Highlight("Holds, with no reserve", Colour.WARNING),
    "reserve": Highlight("Holds", Colour.SUCCESS),
    "unknown": Highlight("Unknown", Colour.NEUTRAL),
}
QueryFormT = TypeVar("QueryFormT", bound=QueryForm)


def _format_rate(rate: float) -> str:
    return f"{format_number(rate)} jobs/s"


def _format_seconds(seconds: float) -> str:
    return f"{format_number(seconds)} s"


def _render_query_page(
    request: HttpRequest, form: QueryFormT, build_sections: Callable[[QueryFormT], Iterable[Section]], title: str
) -> HttpResponse:
    def show_result(form: QueryFormT) -> HttpResponse:
        return render_form(request, form, title=title, sections=list(build_sections(form)))

    return handle_form(request, form, show_result, title=title)


def _build_plan_facts(plan: CapacityPlan) -> Iterator[tuple[str, object]]:
    yield "One host", _format_rate(plan.per_host_rate)
    yield f"Nominal, on {pluralize(plan.hosts, 'host')}", _format_rate(plan.nominal_rate)
    yield f"After losing {pluralize(plan.lose_hosts, 'host')}", _format_rate(plan.surviving_rate)
    yield "Headroom", f"{format_number(plan.headroom_ratio)} times the peak"
    without_loss = plan.lose_hosts and f"({plan.hosts_for_peak} with no loss)"
    yield "Hosts needed", cells.with_note(plan.hosts_needed, without_loss)
    if domain := plan.largest_domain:
        label = cells.label(domain.verdict.capitalize(), _VERDICTS[domain.verdict].colour)
        rate = _format_rate(domain.surviving_rate)
        yield f"Without {domain.name} ({pluralize(domain.hosts, 'host')})", cells.spaced(rate, label)
    if plan.busy_slots is not None and plan.mean_s:
        mean = f"at a mean of {_format_seconds(plan.mean_s)}"
        yield "Busy slots", cells.with_note(format_number(plan.busy_slots), mean)
    if plan.memory_mb is not None and plan.memory_per_host_mb is not None:
        each = f"{format_number(plan.memory_per_host_mb)} MB"
        yield "Memory of each surviving host", cells.with_note(each, f"({format_number(plan.memory_mb)} MB in all)")
    if plan.lead_time_s is not None:
        stages = ", ".join(f"{name.replace('_', ' ')}: {_format_seconds(took)}" for name, took in plan.stages_s.items())
        yield "Lead time", cells.with_note(_format_seconds(plan.lead_time_s), f"({stages})")
    if plan.measurements:
        cited = ", ".join(f"Measurement {pk}" for pk in plan.measurements)
        yield "Evidence", cells.spaced(cited, cells.label("Stale", Colour.WARNING) if plan.stale else "")


def _build_plan_sections(form: PlanForm) -> Iterator[Section]:
    plan = plans.build_plan(form.build_request(plans.PlanRequest))
    yield Banner(plan.verdict.capitalize(), plan.summary, _VERDICTS[plan.verdict].colour, plan.estimate)
    if plan.notes:
        yield Banner("Bear in mind", "\n".join(plan.notes), Colour.WARNING if plan.stale else Colour.NEUTRAL)
    yield Facts("Plan", dict(_build_plan_facts(plan)))
    below, above = cells.label("Below the peak", Colour.DANGER), cells.label("Allows the peak", Colour.SUCCESS)
    rows = cells.numbered_rows(
        [cells.wrapped(ceiling.what.capitalize()), _format_rate(ceiling.rate), below if ceiling.below_peak else above]
        for ceiling in plan.ceilings
    )
    if rows:
        yield Table("Shared ceilings, the lowest first", ["Ceiling", "Highest peak", "Against this peak"], rows)


def _build_demand_row(demand: autoscaling.ClassDemand) -> Row:
    peak = demand.peak_rate and f"a peak of {_format_rate(demand.peak_rate)}"
    arriving = cells.with_note(f"{format_roughly(demand.arrival_rate)} jobs/s", peak)
    time = cells.with_note(cells.format_duration(demand.mean_s), "a guess" if demand.mean_is_guessed else "")
    constraint = demand.held_by and autoscaling.CONSTRAINT_MESSAGES[demand.held_by]
    slots = cells.narrow(cells.with_note(format_roughly(demand.slots), constraint))
    return Row(demand.name, [demand.name, arriving, f"{demand.running:,}", demand.queued_in_words, time, slots])


def _build_scaling_sections(form: ScalingForm) -> Iterator[Section]:
    advice = autoscaling.recommend_hosts(form.build_request(autoscaling.ScalingRequest))
    title = f"The region {advice.region} should have {pluralize(advice.desired_hosts, 'host')}"
    now = f"Serving now: {advice.serving_hosts}. Starting: {advice.starting_hosts}."
    if advice.lead_time_s:
        now += f" A new host takes up to {_format_seconds(advice.lead_time_s)} to become ready."
    dedicated = [
        f"{name} should also have {pluralize(count, 'host')} of its own."
        for name, count in advice.dedicated_hosts.items()
    ]
    colour = Colour.WARNING if advice.desired_hosts > advice.serving_hosts else Colour.INFO
    yield Banner(title, "\n".join([*dedicated, now]), colour)
    demands = [_build_demand_row(demand) for demand in advice.classes if demand.has_work]
    headings = ["Class", "Arriving", "Running", "Queued", "Time a job", "Slots needed"]
    conclusion = " ".join(advice.reasons[len(demands) :])
    yield Table("What the classes need", headings, demands, "Nothing at the moment.", footer=conclusion)
    region = Region.objects.get(name=advice.region)
    hosts = list(Host.objects.filter(region=region).exclude(mode=Mode.RETIRED).order_by("name"))
    rows = []
    for host, removal in zip(hosts, host_removal.assess_removal(region, hosts), strict=True):
        verdict = cells.label("Safe", Colour.SUCCESS) if removal.safe else cells.label("Not yet", Colour.WARNING)
        reasons = cells.spaced(*(obstacle.message for obstacle in removal.obstacles), removal.first)
        rows.append(Row(host.pk, [cells.link(host), verdict, cells.wrapped(reasons)]))
    headings = ["Host", "Removal", "Why, and what to do first"]
    yield Table("Removing one host now", headings, rows, "The region has no host.")


class PeakAdmin(ConsoleAdmin):
    list_display = ["__str__", "workload_class", "region", "expected", "warm_from", "starts_at", "ends_at", "outlook"]
    list_filter = [CLASS_FILTER, name_filter("region", Region)]
    ordering = ["starts_at", "id"]
    empty_message = "Schedule a peak, and hosts have the class's groups warm before it starts."
    watches = "peak host class route"
    list_select_related = ["workload_class", "region"]

    def prepare_rows(self, rows: Sequence[PeakRow]) -> None:
        outlooks = peaks.forecast_peaks(rows)
        for row in rows:
            row.forecast = outlooks.get(row.pk)

    @admin.display(description="Rate")
    def expected(self, row: Peak) -> str:
        return _format_rate(row.rate)

    def outlook(self, row: PeakRow) -> str:
        return _VERDICTS[row.forecast.verdict] if row.forecast else cells.label("Ended")

    def get_sections(self, user: User, row: Peak) -> Iterator[Section]:
        if forecast := peaks.forecast_peaks([row]).get(row.pk):
            note = "An estimate, for the hosts that serve now. Other classes count by their scheduled peaks alone."
            verdict = _VERDICTS[forecast.verdict]
            yield Banner(str(verdict), forecast.summary, verdict.colour, note)
        facts: dict[str, object] = {
            "Class": cells.link(row.workload_class),
            "Region": cells.link(row.region),
            "Rate": _format_rate(row.rate),
            "Lead time": _format_seconds((row.starts_at - row.warm_from).total_seconds()),
            "Groups are warm from": cells.timestamp(row.warm_from),
            "Starts": cells.timestamp(row.starts_at),
            "Ends": cells.timestamp(row.ends_at),
        }
        yield Facts("Peak", facts)
        yield event_admin.history_table("peak", row.pk, "History")

    def get_buttons(self, user: User, row: Peak) -> Iterator[Button]:
        query: dict[str, object] = {"class": row.workload_class, "region": row.region, "peak_rate": row.rate}
        yield Button("Plan for it", cells.filtered_url(Peak, query, "plan"))
        if peaks.can_schedule(user, row.workload_class):
            yield Button("Delete", cells.object_url(row, "delete"), style="danger")

    def get_list_buttons(self, user: User) -> Iterator[Button]:
        if peaks.can_schedule_any(user):
            yield Button("Schedule a peak", cells.url(Peak, "add"), style="primary")

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.path("plan/", "plan", self._plan, READ_METHODS),
            self.path("autoscale/", "autoscale", self._autoscale, READ_METHODS),
            self.path("add/", "add", self._add),
            self.path("<pk>/delete/", "delete", self._delete),
        ]

    def _plan(self, request: HttpRequest) -> HttpResponse:
        return _render_query_page(request, PlanForm(request), _build_plan_sections, "Planner")

    def _autoscale(self, request: HttpRequest) -> HttpResponse:
        return _render_query_page(request, ScalingForm(request), _build_scaling_sections, "Hosts needed now")

    def _add(self, request: HttpRequest) -> HttpResponse:
        message = "Only a class's owner, an operator or an admin can schedule a peak."
        permissions.require(peaks.can_schedule_any(get_user(request)), message)

        def act(form: PeakForm) -> HttpResponse:
            peak = peaks.schedule(get_user(request), form.build_request(peaks.PeakRequest), form.cleaned_data["reason"])
            return redirect_to(request, peak)

        form = PeakForm(request)
        return handle_form(request, form, act, title="Schedule a peak", button="Schedule", crumbs=self.crumbs())

    def _delete(self, request: HttpRequest, row: Peak) -> HttpResponse:
        peaks.require_can_schedule(get_user(request), row.workload_class)
        text = f"Hosts will keep no groups warm for {_format_rate(row.rate)} of {row.workload_class}."
        notice = Banner(f"Delete {row}?", text, Colour.WARNING)
        done = {"success_message": f"{row} has been deleted.", "success_url": cells.url(Peak)}
        return handle_action(request, row, ReasonForm(request), peaks.delete, title="Delete", notice=notice, **done)

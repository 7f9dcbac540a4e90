"""The pages for requesting a limit, and for approving, rejecting or withdrawing a request."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.capacity import conditions
from apps.capacity.limits import services as limit_services
from apps.capacity.limits.services import OVERTAKEN_MESSAGE, LimitSettings
from apps.capacity.models import LimitRequest, Measurement
from apps.capacity.reports.sections import (
    build_findings,
    build_stale_banner,
    build_steps,
    describe_limit,
    describe_limit_json,
)
from apps.console.components import cells
from apps.console.components.changelist import name_filter, state_filter
from apps.console.components.forms import ConsoleForm, handle_form
from apps.console.components.rendering import get_user
from apps.console.pages.base_admin import get_admin, handle_action, redirect_to
from apps.console.pages.capacity.limit_admin import CapacityAdmin, build_limit_facts, render_decider
from apps.core import approval_requests
from apps.core.approval_requests import RequestState
from apps.core.errors import Conflict
from apps.core.rendering.sections import Banner, Button, Facts, Row, Section, Table
from apps.core.states import Colour
from apps.fleet.models import LimitBasis, MarginAction
from apps.policies import permissions
from apps.policies.models import ReleaseState, WorkloadClass


class LimitRequestForm(ConsoleForm):
    per_host = forms.IntegerField(label="Limit per host", help_text="Jobs at once, up to the recommended limit.")
    per_group = forms.IntegerField(label="Limit per group", help_text="Jobs at once in one browser.")
    emergency_memory = forms.FloatField(
        label="Emergency threshold (0 to 1)",
        help_text="The margin is lost when less than this share of memory is available.",
    )
    on_margin_lost = forms.ChoiceField(label="When the margin is lost", choices=MarginAction.choices)
    reason = forms.CharField(required=False, help_text="Optional. The approver reads it, as can anyone with a role.")


class CommentForm(ConsoleForm):
    comment = forms.CharField(required=False, help_text="It stays with the decision. A rejection needs one.")


def request_limit_view(request: HttpRequest, measurement: Measurement) -> HttpResponse:
    user = get_user(request)
    limit_services.require_can_request(user, measurement.workload_class)
    form = LimitRequestForm(request, initial=asdict(limit_services.build_settings(measurement)))

    def act(form: LimitRequestForm) -> HttpResponse:
        reason = form.cleaned_data.pop("reason")
        created = limit_services.request_limit(user, measurement, LimitSettings(**form.cleaned_data), reason)
        return redirect_to(request, created)

    recommended, in_force = measurement.evidence.recommendation, limit_services.get_settings_in_force(measurement)
    assert recommended is not None
    notice = Banner(
        f"The evidence supports {describe_limit(recommended)}",
        f"{recommended.margin}\nIn force now: {describe_limit_json(in_force)} ({in_force['basis']}).",
        Colour.INFO,
        "An approver decides. A request that only lowers an approved limit takes effect at once.",
    )
    crumbs = get_admin(Measurement).crumbs(measurement)
    return handle_form(request, form, act, title="Request a limit", button="Request", crumbs=crumbs, notice=notice)


def _get_old_and_new_limits(limit_request: LimitRequest) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Return the old and the new limit. For a pending request, the old one is what an approval would replace now."""
    measurement, is_pending = limit_request.measurement, limit_request.state == RequestState.PENDING
    old = limit_services.get_settings_in_force(measurement) if is_pending else limit_request.replaces
    recommended = measurement.evidence.recommendation
    assert recommended is not None
    ceiling = old["ceiling"] if limit_request.state == RequestState.APPLIED else recommended.ceiling
    return old, asdict(LimitSettings.from_row(limit_request)) | {"ceiling": ceiling}


def _build_change_table(limit_request: LimitRequest, old: Mapping[str, Any], new: Mapping[str, Any]) -> Table:
    old_facts, new_facts = build_limit_facts(old), build_limit_facts(new)
    rows = [
        Row(name, [name, old_facts[name], value if value == old_facts[name] else cells.strong(value)])
        for name, value in new_facts.items()
    ]
    headings = ["", cells.spaced("Old limit", cells.state(LimitBasis(old["basis"]))), "New limit"]
    measurement = limit_request.measurement
    footer = f"For the release “{measurement.release}” in {measurement.region}, on hosts with {measurement.shape}."
    return Table("The change", headings, rows, footer=footer)


class LimitRequestAdmin(CapacityAdmin):
    list_display = ["number", "state", "for_class", "change", "asked", "decided"]
    list_filter = [state_filter(RequestState), name_filter("class", WorkloadClass, "measurement__workload_class")]
    empty_message = (
        "A limit rises only when someone approves a request. Make one on the page of a conclusive measurement."
    )
    watches = "limit_request"
    list_select_related = ["measurement__workload_class", "requested_by", "decided_by"]
    deferred_fields = ["measurement__document"]
    states = RequestState

    @admin.display(description="Request")
    def number(self, limit_request: LimitRequest) -> str:
        return cells.link(limit_request)

    @admin.display(description="Class")
    def for_class(self, limit_request: LimitRequest) -> str:
        return cells.link(limit_request.measurement.workload_class)

    @admin.display(description="Per host")
    def change(self, limit_request: LimitRequest) -> str:
        return f"{limit_request.replaces['per_host']} → {limit_request.per_host}"

    def asked(self, limit_request: LimitRequest) -> str:
        return cells.with_note(cells.link(limit_request.requested_by), cells.timestamp(limit_request.requested_at))

    def decided(self, limit_request: LimitRequest) -> str:
        return render_decider(limit_request)

    def get_watches(self, limit_request: LimitRequest) -> str:
        evidence = f"measurement:{limit_request.measurement_id}"
        return f"limit_request {evidence} class profile route isolation_policy release user"

    def get_sections(self, user: User, limit_request: LimitRequest) -> Iterator[Section]:
        measurement = limit_request.measurement
        if limit_request.state == RequestState.PENDING:
            if obstacle := limit_services.find_approval_obstacle(user, limit_request):
                yield Banner("You cannot approve this", obstacle, Colour.INFO)
            changes = conditions.find_changes(measurement)
            yield from build_stale_banner(changes, "Nobody can approve this: its evidence is stale")
            if limit_services.is_overtaken(limit_request):
                yield Banner("Nobody can approve this: it has been overtaken", OVERTAKEN_MESSAGE, Colour.WARNING)
        if limit_request.is_own_approval:
            yield Banner("An own approval", f"{limit_request.decided_by} asked for this, and was the only approver.")
        facts: dict[str, object] = {
            "State": self.state(limit_request),
            "Class": self.for_class(limit_request),
            "Evidence": cells.with_note(cells.link(measurement), "quick" if measurement.quick else "full"),
            "Asked": self.asked(limit_request),
            "Reason": cells.plain(limit_request.reason),
        }
        if limit_request.decided_at:
            facts |= {"Decided": self.decided(limit_request), "Comment": cells.plain(limit_request.comment)}
        if limit := limit_request.limit:
            facts["Limit"] = cells.with_note(cells.link(limit), "ended" if limit.ended_at else "in force")
        yield Facts("Request", facts)
        old, new = _get_old_and_new_limits(limit_request)
        yield _build_change_table(limit_request, old, new)
        yield from build_findings(measurement, (old["per_host"], new["per_host"]))
        yield from build_steps(measurement)

    def get_buttons(self, user: User, limit_request: LimitRequest) -> Iterator[Button]:
        if (release := limit_request.measurement.release).state in (ReleaseState.CANDIDATE, ReleaseState.CANARY):
            yield Button("The release's next step", cells.object_url(release))
        if limit_request.state != RequestState.PENDING:
            return
        if user == limit_request.requested_by:
            yield Button("Withdraw", cells.object_url(limit_request, "withdraw"), posts=True)
        if permissions.can_approve(user, limit_request.measurement.workload_class):
            yield Button("Reject", cells.object_url(limit_request, "reject"), style="danger")
        if limit_services.find_approval_obstacle(user, limit_request):
            return
        if not conditions.find_changes(limit_request.measurement) and not limit_services.is_overtaken(limit_request):
            yield Button("Approve", cells.object_url(limit_request, "approve"), style="primary")

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.path("<pk>/approve/", "approve", self.approve),
            self.path("<pk>/reject/", "reject", self.reject),
            self.action_path("withdraw", limit_services.withdraw),
        ]

    def approve(self, request: HttpRequest, limit_request: LimitRequest) -> HttpResponse:
        user = get_user(request)
        obstacle = limit_services.find_approval_obstacle(user, limit_request)
        permissions.require(obstacle is None, obstacle or "")
        approval_requests.require_pending(limit_request)
        if request.method != "POST" and limit_services.is_overtaken(limit_request):
            raise Conflict(OVERTAKEN_MESSAGE)

        old, new = map(describe_limit_json, _get_old_and_new_limits(limit_request))
        note = ""
        if user == limit_request.requested_by:
            warning = limit_services.get_own_approval_warning(user, limit_request)
            note = f"You asked for it and are the only approver, so it is recorded as your own approval. {warning}"
        title = f"Approve this limit for the class {limit_request.measurement.workload_class}?"
        text = f"Old limit: {old}.\nNew limit: {new}. It takes effect at once."
        notice = Banner(title, text, Colour.WARNING if note else Colour.INFO, note.strip())
        page = {"title": "Approve", "notice": notice, "success_message": "Approved. The limit is in force."}
        return handle_action(request, limit_request, CommentForm(request), limit_services.approve, **page)

    def reject(self, request: HttpRequest, limit_request: LimitRequest) -> HttpResponse:
        limit_services.require_can_decide(get_user(request), limit_request.measurement.workload_class)
        approval_requests.require_pending(limit_request)
        notice = Banner("Reject this request?", "The limit in force stays as it is.", Colour.WARNING)
        form = CommentForm(request)
        return handle_action(request, limit_request, form, limit_services.reject, title="Reject", notice=notice)

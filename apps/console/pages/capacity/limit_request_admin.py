"""Asking for a limit, and deciding on it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from django import forms as fields
from django.contrib import admin, messages
from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern

from apps.capacity import conditions
from apps.capacity.limits import services as limit_services
from apps.capacity.limits.services import LimitSettings
from apps.capacity.models import LimitRequest, Measurement
from apps.capacity.reports.sections import build_summary
from apps.console.components import cells, forms
from apps.console.components.changelist import name_filter, state_filter
from apps.console.components.rendering import get_user
from apps.console.components.sections import Banner, Button, Facts, Row, Section, Table
from apps.console.pages.base_admin import FORM_METHODS, POST_ONLY, ConsoleAdmin, get_admin
from apps.console.pages.capacity import limit_admin, sections
from apps.core import approval_requests
from apps.core.approval_requests import RequestState
from apps.core.errors import Conflict
from apps.core.states import Colour
from apps.fleet.models import LimitBasis, MarginAction
from apps.policies import permissions
from apps.policies.models import ReleaseState, WorkloadClass

_OVERTAKEN = "The limit in force has been lowered since this was asked for. To raise it, ask again."


class LimitRequestForm(forms.ConsoleForm):
    per_host = fields.IntegerField(label="Limit per host", help_text="Jobs at once, up to the recommended limit.")
    per_group = fields.IntegerField(label="Limit per group", help_text="Jobs at once in one browser.")
    emergency_memory = fields.FloatField(
        label="Emergency threshold (0 to 1)",
        help_text="The margin is lost when less than this share of memory is available.",
    )
    on_margin_lost = fields.ChoiceField(label="When the margin is lost", choices=MarginAction.choices)
    reason = fields.CharField(required=False, help_text="Optional. The approver reads it, as can anyone with a role.")


class CommentForm(forms.ConsoleForm):
    comment = fields.CharField(required=False, help_text="It stays with the decision. A rejection needs one.")


def request_limit_view(request: HttpRequest, measurement: Measurement) -> HttpResponse:
    limit_services.require_can_request(get_user(request), measurement.workload_class)
    form = LimitRequestForm(request, initial=asdict(limit_services.build_settings(measurement)))

    def act(form: LimitRequestForm) -> HttpResponse:
        reason = form.cleaned_data.pop("reason")
        return redirect(
            cells.object_url(
                limit_services.request_limit(get_user(request), measurement, LimitSettings(**form.cleaned_data), reason)
            )
        )

    recommended, now = measurement.evidence.recommendation, limit_services.get_settings_in_force(measurement)
    assert recommended is not None
    notice = Banner(
        f"The evidence supports {limit_admin.describe_limit(dict(recommended))}",
        f"{recommended.margin}\nIn force now: {limit_admin.describe_limit(now)} ({now['basis']}).",
        Colour.INFO,
        "An approver decides. A request that only lowers an approved limit takes effect at once.",
    )
    crumbs = get_admin(Measurement).crumbs(measurement)
    return forms.handle_form(
        request, form, act, title="Request a limit", button="Request", crumbs=crumbs, notice=notice
    )


def _get_old_and_new_limits(asked: LimitRequest) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """While it waits, the old limit is the one that an approval would replace now."""
    old = (
        limit_services.get_settings_in_force(asked.measurement)
        if asked.state == RequestState.PENDING
        else asked.replaces
    )
    recommended = asked.measurement.evidence.recommendation
    assert recommended is not None
    ceiling = old["ceiling"] if asked.state == RequestState.APPLIED else recommended.ceiling
    return old, asdict(LimitSettings.of(asked)) | {"ceiling": ceiling}


def _build_change_table(asked: LimitRequest, old: Mapping[str, Any], new: Mapping[str, Any]) -> Table:
    was, wanted = limit_admin.build_limit_facts(old), limit_admin.build_limit_facts(new)
    rows = [Row(name, [name, was[name], it if it == was[name] else cells.strong(it)]) for name, it in wanted.items()]
    headings = ["", cells.joined(["Old limit", cells.state(LimitBasis(old["basis"]))], " "), "New limit"]
    measurement = asked.measurement
    footer = f"For the release “{measurement.release}” in {measurement.region}, on hosts with {measurement.shape}."
    return Table("The change", headings, rows, footer=footer)


class LimitRequestPage(ConsoleAdmin):
    list_display = ["number", "status", "for_class", "change", "asked", "decided"]
    list_filter = [state_filter(RequestState), name_filter("class", WorkloadClass, "measurement__workload_class")]
    ordering = ["-id"]
    empty_message = (
        "A limit rises only when someone approves a request. Make one on the page of a conclusive measurement."
    )
    watches = "limit_request"

    def get_rows(self) -> QuerySet[LimitRequest]:
        rows = LimitRequest.objects.select_related("measurement__workload_class", "requested_by", "decided_by")
        return rows.defer("measurement__document")

    @admin.display(description="Request")
    def number(self, asked: LimitRequest) -> str:
        return cells.link(asked)

    @admin.display(description="State")
    def status(self, asked: LimitRequest) -> str:
        return cells.state(RequestState(asked.state))

    @admin.display(description="Class")
    def for_class(self, asked: LimitRequest) -> str:
        return cells.link(asked.measurement.workload_class)

    @admin.display(description="Per host")
    def change(self, asked: LimitRequest) -> str:
        return f"{asked.replaces['per_host']} → {asked.per_host}"

    def asked(self, asked: LimitRequest) -> str:
        return cells.with_note(cells.link(asked.requested_by), cells.timestamp(asked.requested_at))

    def decided(self, asked: LimitRequest) -> str:
        return limit_admin.render_decider(asked)

    def get_list_buttons(self, user: User) -> Iterator[Button]:
        yield Button("Choose a class to measure", cells.url(WorkloadClass))

    def get_watches(self, asked: LimitRequest) -> str:
        return f"limit_request measurement:{asked.measurement_id} class profile route isolation_policy release user"

    def get_sections(self, user: User, asked: LimitRequest) -> Iterator[Section]:
        measurement = asked.measurement
        if asked.state == RequestState.PENDING:
            if obstacle := limit_services.find_approval_obstacle(user, asked):
                yield Banner("You cannot approve this", obstacle, Colour.INFO)
            yield from sections.build_stale_banner(
                conditions.find_changes(measurement), "Nobody can approve this: its evidence is stale"
            )
            if limit_services.is_overtaken(asked):
                yield Banner("Nobody can approve this: it has been overtaken", _OVERTAKEN, Colour.WARNING)
        if asked.is_own_approval:
            yield Banner("An own approval", f"{asked.decided_by} asked for this, and was the only approver.")
        facts: dict[str, object] = {
            "State": self.status(asked),
            "Class": self.for_class(asked),
            "Evidence": cells.with_note(cells.link(measurement), "quick" if measurement.quick else "full"),
            "Asked": self.asked(asked),
            "Reason": cells.plain(asked.reason),
        }
        if asked.decided_at:
            facts |= {"Decided": self.decided(asked), "Comment": cells.plain(asked.comment)}
        if asked.limit:
            facts["Limit"] = cells.with_note(cells.link(asked.limit), "ended" if asked.limit.ended_at else "in force")
        yield Facts("Request", facts)
        old, new = _get_old_and_new_limits(asked)
        yield _build_change_table(asked, old, new)
        yield from sections.sections(build_summary(measurement, (old["per_host"], new["per_host"])))

    def get_buttons(self, user: User, asked: LimitRequest) -> Iterator[Button]:
        if (release := asked.measurement.release).state in (ReleaseState.CANDIDATE, ReleaseState.CANARY):
            yield Button("The release's next step", cells.object_url(release))
        if asked.state != RequestState.PENDING:
            return
        if user == asked.requested_by:
            yield Button("Withdraw", cells.object_url(asked, "withdraw"), posts=True)
        if permissions.can_approve(user, asked.measurement.workload_class):
            yield Button("Reject", cells.object_url(asked, "reject"), style="danger")
        is_theirs = not limit_services.find_approval_obstacle(user, asked)
        if is_theirs and not conditions.find_changes(asked.measurement) and not limit_services.is_overtaken(asked):
            yield Button("Approve", cells.object_url(asked, "approve"), style="primary")

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.path("<pk>/approve/", "approve", self.approve, FORM_METHODS),
            self.path("<pk>/reject/", "reject", self.reject, FORM_METHODS),
            self.path("<pk>/withdraw/", "withdraw", self.withdraw, POST_ONLY),
        ]

    def approve(self, request: HttpRequest, asked: LimitRequest) -> HttpResponse:
        obstacle = limit_services.find_approval_obstacle(get_user(request), asked)
        permissions.require(obstacle is None, obstacle or "")
        approval_requests.require_pending(asked)
        if request.method != "POST" and limit_services.is_overtaken(asked):
            raise Conflict(_OVERTAKEN)

        def approve(form: CommentForm) -> HttpResponse:
            limit_services.approve(get_user(request), asked, **form.cleaned_data)
            messages.success(request, "Approved. The limit is in force.")
            return redirect(cells.object_url(asked))

        old, new = map(limit_admin.describe_limit, _get_old_and_new_limits(asked))
        is_own = get_user(request) == asked.requested_by
        own = "You asked for it and are the only approver, so it is recorded as your own approval."
        notice = Banner(
            f"Approve this limit for the class {asked.measurement.workload_class}?",
            f"Old limit: {old}.\nNew limit: {new}. It takes effect at once.",
            Colour.WARNING if is_own else Colour.INFO,
            f"{own} {limit_services.get_own_approval_warning(get_user(request), asked)}".strip() if is_own else "",
        )
        form, crumbs = CommentForm(request), self.crumbs(asked)
        return forms.handle_form(
            request, form, approve, title="Approve", button="Approve", crumbs=crumbs, notice=notice
        )

    def reject(self, request: HttpRequest, asked: LimitRequest) -> HttpResponse:
        limit_services.require_can_decide(get_user(request), asked.measurement.workload_class)
        approval_requests.require_pending(asked)

        def reject(form: CommentForm) -> HttpResponse:
            limit_services.reject(get_user(request), asked, **form.cleaned_data)
            return redirect(cells.object_url(asked))

        notice = Banner("Reject this request?", "The limit in force stays as it is.", Colour.WARNING)
        form, crumbs = CommentForm(request), self.crumbs(asked)
        return forms.handle_form(request, form, reject, title="Reject", button="Reject", crumbs=crumbs, notice=notice)

    def withdraw(self, request: HttpRequest, asked: LimitRequest) -> HttpResponse:
        limit_services.withdraw(get_user(request), asked)
        return redirect(cells.object_url(asked))

"""The pages of measurements, and the form that starts one."""

import hashlib
from collections.abc import Iterator
from typing import Any

from django import forms
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import URLPattern

from apps.capacity import conditions
from apps.capacity.limits import services as limit_services
from apps.capacity.measurement import services as measurement_services
from apps.capacity.measurement import warm_comparison
from apps.capacity.models import LimitRequest, Measurement, MeasurementState
from apps.capacity.reports.html_export import render_measurement_html
from apps.capacity.reports.sections import build_details, build_findings, build_outcome, build_steps
from apps.capacity.reports.warm_comparison import build_warm_comparison
from apps.capacity.schemas import serialize_measurement
from apps.console.components import cells
from apps.console.components.changelist import CLASS_FILTER, name_filter, state_filter
from apps.console.components.forms import ConsoleForm, name_choice_field, render_form
from apps.console.components.rendering import get_user
from apps.console.pages.base_admin import READ_METHODS, get_admin, redirect_to
from apps.console.pages.capacity import limit_request_admin
from apps.console.pages.capacity.limit_admin import CapacityAdmin
from apps.core.approval_requests import RequestState
from apps.core.errors import NotFound, Refusal
from apps.core.rendering.sections import Banner, Button, Facts, Section
from apps.core.states import Colour, Mode
from apps.fleet.models import Host
from apps.policies.models import Release, ReleaseState, WorkloadClass


class MeasureForm(ConsoleForm):
    length = forms.ChoiceField(
        choices=[("full", "Full"), ("quick", "Quick: 2 minutes at most")],
        help_text="A quick one has short steps and a short soak, and says what it left out.",
    )
    host = name_choice_field(
        Host.objects.exclude(mode=Mode.RETIRED).order_by("name"), "The one whose absence costs least"
    )
    release = name_choice_field(Release.objects.order_by("-id"), "The class's active one")

    def __init__(self, request: HttpRequest, workload_class: WorkloadClass) -> None:
        super().__init__(request, initial=request.GET.dict())
        self._class = workload_class
        self.shown = ""
        """A digest of the notices on the page. A measurement starts only if the submitted digest matches."""
        if not warm_comparison.find_obstacle(workload_class):
            self.fields["compare_warm"] = forms.BooleanField(
                label="Show what warm contexts would gain",
                required=False,
                help_text="Adds two steps, with fresh contexts and with warm ones. They do not affect the limit.",
            )
        others = WorkloadClass.objects.exclude(pk=workload_class.pk).filter(representative__isnull=False)
        if others.exists():
            self.fields["together_with"] = forms.ModelMultipleChoiceField(
                others.order_by("name"),
                label="Confirm together with",
                required=False,
                to_field_name="name",
                widget=forms.CheckboxSelectMultiple,
                help_text="Runs the classes at once, in their real proportions, and recommends no limit. "
                "Each must have been measured alone.",
            )

    def _get_linked_choices(self) -> dict[str, Any]:
        """Return the host and the release that the URL's query string selects."""
        try:
            return {name: self.fields[name].clean(self.initial.get(name)) for name in ("host", "release")}
        except ValidationError:
            raise NotFound("The link names a host or a release that there is not. Choose one below.") from None

    def build_request(self, host: Host | None = None) -> measurement_services.MeasurementRequest:
        chosen = self.cleaned_data if self.is_bound else self._get_linked_choices()
        return measurement_services.MeasurementRequest(
            self._class,
            quick=chosen.get("length") == "quick",
            host=host or chosen.get("host"),
            release=chosen.get("release"),
            together_with=list(chosen.get("together_with", ())),
            compare_warm=chosen.get("compare_warm", False),
        )

    def build_notice(self, proposal: measurement_services.MeasurementProposal) -> Banner:
        text = "\n".join(proposal.notices)
        self.shown = hashlib.sha256(text.encode()).hexdigest()
        title = "Nothing has started yet. This is what will happen now" if self.is_bound else "What will happen"
        return Banner(title, text, Colour.WARNING, "If your choices change any of this, you are told before it starts.")


def measure_view(request: HttpRequest, workload_class: WorkloadClass) -> HttpResponse:
    user, form = get_user(request), MeasureForm(request, workload_class)
    measurement_services.require_can_measure(user, workload_class)
    notice, status = None, 400 if form.errors else 200
    try:
        if not form.errors:
            proposal = measurement_services.propose(user, form.build_request())
            notice = form.build_notice(proposal)
            if request.POST.get("shown") == form.shown:
                measurement = measurement_services.start(user, form.build_request(proposal.host), confirmed=True)
                return redirect_to(request, measurement)
    except Refusal as refusal:
        if form.is_bound:
            form.add_refusal(refusal)
            status = refusal.status
        else:
            notice = Banner("It cannot be measured now", str(refusal), Colour.WARNING)
    crumbs = get_admin(WorkloadClass).crumbs(workload_class)
    return render_form(
        request, form, title="Measure", button="Start measuring", crumbs=crumbs, notice=notice, status=status
    )


class MeasurementAdmin(CapacityAdmin):
    list_display = ["__str__", "state", "workload_class", "recommends", "kind", "host", "release", "asked"]
    list_filter = [
        state_filter(MeasurementState),
        CLASS_FILTER,
        name_filter("host", Host),
        name_filter("release", Release),
    ]
    empty_message = "A measurement finds how many jobs of a class a host can run at once. Start one on a class's page."
    watches = "measurement"
    detail_watches = "measurement:{pk} limit_request class profile route isolation_policy release"
    list_select_related = ["workload_class", "region", "release", "host", "requested_by"]
    deferred_fields = ["document"]
    states = MeasurementState

    def recommends(self, measurement: Measurement) -> str:
        return f"{measurement.recommended_limit} per host" if measurement.recommended_limit else cells.NOTHING

    def kind(self, measurement: Measurement) -> str:
        return ("Quick" if measurement.quick else "Full") + (", together" if measurement.mix else "")

    def asked(self, measurement: Measurement) -> str:
        return cells.with_note(cells.link(measurement.requested_by), cells.timestamp(measurement.created_at))

    def get_sections(self, user: User, measurement: Measurement) -> Iterator[Section]:
        yield from build_outcome(measurement)
        facts: dict[str, object] = {
            "State": cells.with_note(self.state(measurement), self.kind(measurement)),
            "Class": cells.link(measurement.workload_class),
            "Host": cells.link(measurement.host),
            "Asked": self.asked(measurement),
        }
        if not measurement.has_ended:
            facts["Expected to end"] = cells.timestamp(measurement.reservation.expected_end_at)
        if measurement.recommended_limit:
            facts["Recommends"] = cells.strong(self.recommends(measurement))
        yield Facts("Measurement", facts)
        yield from build_findings(measurement)
        yield from build_warm_comparison(measurement)
        yield from build_steps(measurement)
        page = get_admin(LimitRequest)
        if citing := page.get_rows().filter(measurement=measurement).order_by("-id")[: page.list_per_page]:
            yield page.build_table("Requests that cite it", citing, without=["for_class"])
        yield from build_details(measurement)

    def get_buttons(self, user: User, measurement: Measurement) -> Iterator[Button]:
        if measurement.release.state in (ReleaseState.CANDIDATE, ReleaseState.CANARY):
            yield Button("The release's next step", cells.object_url(measurement.release))
        yield Button("Download JSON", cells.object_url(measurement, "json"))
        yield Button("Download HTML", cells.object_url(measurement, "html"))
        if not measurement.has_ended and measurement_services.can_cancel(user, measurement):
            yield Button("Cancel measurement", cells.object_url(measurement, "cancel"), posts=True, style="danger")
        may_ask = measurement.recommended_limit and limit_services.can_request(user, measurement.workload_class)
        pending = measurement.requests.filter(state=RequestState.PENDING).order_by("pk").last()
        if pending and not limit_services.is_overtaken(pending):
            yield Button(f"See request {pending.pk}", cells.object_url(pending), style="primary")
        elif may_ask and not conditions.find_changes(measurement):
            yield Button("Request this limit", cells.object_url(measurement, "request"), style="primary")

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.action_path("cancel", measurement_services.cancel),
            self.path("<pk>/request/", "request", limit_request_admin.request_limit_view),
            self.path("<pk>/json/", "json", self.download_json, READ_METHODS),
            self.path("<pk>/html/", "html", self.download_html, READ_METHODS),
        ]

    def download_json(self, request: HttpRequest, measurement: Measurement) -> HttpResponse:
        headers = {"Content-Disposition": f'attachment; filename="measurement-{measurement.pk}.json"'}
        return JsonResponse(serialize_measurement(measurement), json_dumps_params={"indent": 2}, headers=headers)

    def download_html(self, request: HttpRequest, measurement: Measurement) -> HttpResponse:
        headers = {"Content-Disposition": f'attachment; filename="measurement-{measurement.pk}.html"'}
        return HttpResponse(render_measurement_html(measurement), headers=headers)

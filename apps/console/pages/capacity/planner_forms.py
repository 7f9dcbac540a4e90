"""The planner's forms. Their fields have the API's names, and the API's pydantic models validate them."""

from collections.abc import Iterator
from typing import Any, TypeVar

from django import forms
from django.db.models import Model
from django.http import HttpRequest
from pydantic import BaseModel

from apps.capacity.planner import autoscaling, peaks
from apps.console.components.forms import ConsoleForm, reason_field
from apps.console.components.rendering import get_user
from apps.console.entry_forms.schema_fields import get_name_choices
from apps.jobspec.validation import validate_model
from apps.policies.models import Region, WorkloadClass

M = TypeVar("M", bound=BaseModel)


def _float_field(label: str, help_text: str = "", *, required: bool = False) -> forms.FloatField:
    return forms.FloatField(label=label, help_text=help_text, required=required)


def _integer_field(label: str, help_text: str = "") -> forms.IntegerField:
    return forms.IntegerField(label=label, help_text=help_text, required=False)


def _datetime_field(label: str) -> forms.DateTimeField:
    return forms.DateTimeField(label=label, widget=forms.DateTimeInput({"type": "datetime-local"}))


def _name_field(label: str, model: type[Model], blank: str = "", help_text: str = "") -> forms.ChoiceField:
    choices = [*([("", blank)] if blank else []), *get_name_choices(model)]
    return forms.ChoiceField(label=label, choices=choices, required=not blank, help_text=help_text)


class _StagesField(forms.CharField):
    def clean(self, value: Any) -> list[float] | None:
        return [forms.FloatField().clean(number) for number in super().clean(value).replace(",", " ").split()] or None


class _PlannerForm(ConsoleForm):
    def build_request(self, model: type[M]) -> M:
        values = {name: value for name, value in self.cleaned_data.items() if value not in (None, "")}
        values.pop("reason", None)
        return validate_model(model, values)


class QueryForm(_PlannerForm):
    """A form that changes nothing. It is submitted with GET, so that its result has a URL."""

    page_template = "planning"

    def __init__(self, request: HttpRequest, defaults: dict[str, Any] | None = None) -> None:
        super().__init__(request)
        self.data = (defaults or {}) | request.GET.dict()
        self.is_bound = bool(self.data)


class PlanForm(QueryForm):
    peak_rate = _float_field("Peak rate", "Jobs a second.", required=True)
    per_host_rate = _float_field("Rate of one host", "Jobs a second. Needed without a class.")
    hosts = _integer_field("Hosts", "Empty: those that serve the class, or as many as are needed.")
    lose_hosts = _integer_field("Hosts lost", "Empty: 1.")
    hosts_per_domain = _integer_field("Hosts in the largest failure domain", "On one machine, or in one zone.")
    mean_s = _float_field("Mean time of a job", "Seconds. The mean, never the p95.")
    slot_memory_mb = _float_field("Private memory of a slot", "MB.")
    shared_memory_mb = _float_field("Shared memory", "MB, counted once on each host.")
    stages_s = _StagesField(label="Stages of readiness", required=False, help_text="Seconds, as in 60, 90, 30, 30.")
    provisioning_s = _float_field("Provisioning time", "Seconds to get a machine, before those stages.")
    route_max_jobs = _integer_field("Route: jobs at once")
    route_max_starts_per_minute = _integer_field("Route: starts a minute")
    identities = _integer_field("Identities", "Each runs one job at a time.")
    class_ceiling = _integer_field("Site: jobs at once", "The class's ceiling for the whole fleet.")
    database_connections = _integer_field("Database connections", "Those that hosts may use.")
    connections_per_host = _integer_field("Connections of one host", "Empty: counted from its groups.")
    max_hosts = _integer_field("Maximum of hosts")

    _FIELDSETS = {
        "Peak and hosts": ["class", "region", "peak_rate", "per_host_rate", "hosts", "lose_hosts"],
        "Slots and memory (optional)": ["mean_s", "slot_memory_mb", "shared_memory_mb"],
        "Lead time and failure domains (optional)": ["stages_s", "provisioning_s", "hosts_per_domain"],
    }

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request)
        hint = "Its approved evidence and its fleet fill in what you leave empty."
        self.fields["class"] = _name_field("Class", WorkloadClass, "None: typed figures only", hint)
        self.fields["region"] = _name_field("Region", Region, "The class's first")

    def fieldsets(self) -> Iterator[tuple[str, list[forms.BoundField]]]:
        for heading, names in self._FIELDSETS.items():
            yield heading, [self[name] for name in names]
        shown = {name for names in self._FIELDSETS.values() for name in names}
        yield "Shared ceilings (optional)", [field for field in self if field.name not in shown]


class ScalingForm(QueryForm):
    reserve = _float_field("Reserve", "A share of arrivals and peaks: 0.2 is 20%.")
    min_hosts = _integer_field("Minimum of hosts")
    max_hosts = _integer_field("Maximum of hosts", "Empty: none.")

    def __init__(self, request: HttpRequest) -> None:
        regions = dict(get_name_choices(Region))
        defaults = {"region": next(iter(regions), ""), "reserve": autoscaling.DEFAULT_RESERVE, "min_hosts": 1}
        super().__init__(request, defaults)
        self.fields = {"region": forms.ChoiceField(label="Region", choices=regions)} | self.fields


class PeakForm(_PlannerForm):
    rate = _float_field("Rate", "All of the class's jobs a second, at the peak.", required=True)
    starts_at = _datetime_field("Starts (UTC)")
    ends_at = _datetime_field("Ends (UTC)")
    provisioning_s = _float_field(
        "Provisioning time", "Optional. Seconds to get a machine, added to the measured stages."
    )
    reason = reason_field()

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request)
        classes = WorkloadClass.objects.order_by("name")
        choices = [(row.name, row.name) for row in classes if peaks.can_schedule(get_user(request), row)]
        # A CharField, so that the service rejects another user's class and gives its reason.
        workload_class = forms.CharField(label="Class", widget=forms.Select(choices=choices))
        region = _name_field("Region", Region, "The class's first")
        self.fields = {"class": workload_class, "region": region} | self.fields

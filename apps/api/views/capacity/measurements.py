"""Endpoints that start, read, cancel and export measurements. Their evidence is read-only."""

from typing import Annotated

import django_filters as filters
from django.http import HttpResponse, HttpResponseBase
from django.utils.http import content_disposition_header
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import Field
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.reverse import reverse

from apps.api import problems
from apps.api.filters import ClassRegionReleaseFilters
from apps.api.parsers import parse_body, parse_confirm
from apps.api.views.base import ReportViewSet, get_user, post_action
from apps.capacity import schemas
from apps.capacity.measurement import services as measurement_services
from apps.capacity.measurement.services import parse_measurement_request
from apps.capacity.models import MeasurementState
from apps.capacity.reports import html_export
from apps.jobspec.base import Model, Name

CONFIRM = OpenApiParameter("confirm", bool, description="Without it, the answer is 409 with the `notices` to read.")


class NewMeasurement(Model):
    class_: Name = Field(alias="class")
    quick: bool = False
    """It takes 2 minutes at most, and says what it left out."""
    host: Name | None = None
    """By default, the one whose absence costs least."""
    region: Name | None = None
    """By default, that of the class's first route."""
    release: Name | None = None
    """By default, the class's active one."""
    with_: Annotated[list[Name], Field(max_length=100)] = Field([], alias="with")
    """Classes to confirm it together with, once each has been measured alone."""
    compare_warm: bool = False
    """It also measures what warm contexts would gain, in two further steps that support no limit."""


class MeasurementFilters(ClassRegionReleaseFilters):
    state = filters.MultipleChoiceFilter(choices=MeasurementState.choices, distinct=False)
    host = filters.CharFilter("host__name")


class MeasurementViewSet(ReportViewSet, report=schemas.Report, serialize=schemas.serialize_measurement):
    queryset = schemas.get_measurements().defer("document")
    filterset_class = MeasurementFilters
    retrieve_description = "Read a measurement. While it runs, it has the steps so far."

    @extend_schema(responses=schemas.Summary)
    def list(self, request: Request) -> Response:
        """Measurements without their evidence, the newest first."""
        return self.list_response(schemas.serialize_summary)

    @extend_schema(request=NewMeasurement, parameters=[CONFIRM], responses={202: schemas.Report})
    def create(self, request: Request) -> HttpResponseBase:
        """Start a measurement. Its host takes no other work until it ends."""
        confirmed = parse_confirm(request)
        body = parse_body(NewMeasurement, request)
        options = parse_measurement_request(body.class_, body.with_, **body.model_dump(exclude={"class_", "with_"}))
        if not confirmed:
            return problems.confirmation_response(measurement_services.propose(get_user(request), options).notices)
        measurement = measurement_services.start(get_user(request), options, confirmed=True)
        location = reverse("measurement-detail", [measurement.pk], request=request)
        return Response(schemas.serialize_measurement(measurement), status=202, headers={"Location": location})

    @post_action(request=None, responses=schemas.Report)
    def cancel(self, request: Request, pk: str) -> Response:
        """Stop a measurement, and return its host to service. Repeating it is harmless."""
        return self.call_service(measurement_services.cancel)

    @extend_schema(operation_id="measurements_export", responses={(200, "text/html"): str})
    @action(detail=True, url_path=r"report\.html", filter_backends=[])
    def export(self, request: Request, pk: str) -> HttpResponseBase:
        """Download the report as one HTML file, which loads nothing else."""
        measurement = self.get_object()
        headers = {
            "Content-Disposition": content_disposition_header(True, f"measurement-{measurement.pk}.html"),
            "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'",
            "Cache-Control": "private, no-store",
        }
        return HttpResponse(html_export.render_measurement_html(measurement), headers=headers)

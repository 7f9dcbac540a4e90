"""Endpoints for limit requests, limits, reservations and breaches. Decisions cannot be edited."""

from typing import Annotated, Literal

import django_filters as filters
from django import forms
from drf_spectacular.utils import extend_schema
from pydantic import Field
from rest_framework import serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.filters import ClassFilters, ClassRegionReleaseFilters, WithClassFilterSet, strict_boolean_filter
from apps.api.parsers import parse_body, parse_query
from apps.api.serializers import WithClassSerializer, related_name_field
from apps.api.views.base import ID_REGEX, Comment, ReportViewSet, get_user, post_action
from apps.capacity import schemas
from apps.capacity.evidence import ReportModel
from apps.capacity.limits import services as limit_services
from apps.core.approval_requests import RequestState
from apps.core.errors import Invalid
from apps.fleet.models import Breach, Reservation, ReservationState
from apps.jobspec.base import Model

JobCount = Annotated[int, Field(le=1_000_000)]


class NewLimitRequest(Model):
    """What is left out is as the measurement recommends, or else as it is now."""

    measurement: Annotated[int, Field(ge=1, lt=10**18)]
    per_host: JobCount | None = None
    per_group: JobCount | None = None
    emergency_memory: float | None = None
    """The margin is lost when less than this share of memory is available."""
    on_margin_lost: Literal["reduce", "divert", "drain"] | None = None
    reason: Comment = ""


class Decision(Model):
    comment: Comment = ""
    """A rejection needs one."""


class Lowering(Model):
    """Give at least one."""

    per_host: JobCount | None = None
    per_group: JobCount | None = None
    ceiling: JobCount | None = None
    """Jobs at once in the whole fleet."""


class Lowered(ReportModel):
    results: list[schemas.LimitReport]
    """The limits that fell."""


class IdFilter(filters.NumberFilter):
    field_class = forms.IntegerField


class LimitRequestFilters(WithClassFilterSet):
    state = filters.MultipleChoiceFilter(choices=RequestState.choices, distinct=False)
    measurement = IdFilter()
    class_ = filters.CharFilter("measurement__workload_class__name")


class LimitRequestViewSet(ReportViewSet, report=schemas.LimitRequestReport, serialize=schemas.serialize_request):
    queryset = schemas.get_limit_requests()
    filterset_class = LimitRequestFilters
    list_description = "Requests for limits with their decisions, the newest first."
    retrieve_description = "Read a request."

    @extend_schema(request=NewLimitRequest, responses={201: schemas.LimitRequestReport})
    def create(self, request: Request) -> Response:
        """Ask for a limit, on a measurement. One that only lowers an approved limit is `applied` at once."""
        parse_query(request)
        body = parse_body(NewLimitRequest, request)
        if (measurement := schemas.get_measurements().filter(pk=body.measurement).first()) is None:
            raise Invalid(f"There is no measurement {body.measurement}.", "measurement")
        settings = limit_services.build_settings(measurement, **body.model_dump(exclude={"measurement", "reason"}))
        limit_request = limit_services.request_limit(get_user(request), measurement, settings, body.reason)
        return Response(schemas.serialize_request(limit_request), status=201)

    @post_action(request=Decision, responses=schemas.LimitRequestReport)
    def approve(self, request: Request, pk: str) -> Response:
        """Put the limit in force. The requester cannot, while another approver exists."""
        return self.call_service(limit_services.approve, Decision)

    @post_action(request=Decision, responses=schemas.LimitRequestReport)
    def reject(self, request: Request, pk: str) -> Response:
        """Turn a request down, and say why."""
        return self.call_service(limit_services.reject, Decision)

    @post_action(request=None, responses=schemas.LimitRequestReport)
    def withdraw(self, request: Request, pk: str) -> Response:
        """Take your own request back."""
        return self.call_service(limit_services.withdraw)


class LimitFilters(ClassRegionReleaseFilters):
    in_force = strict_boolean_filter("ended_at", "isnull", "In force", "Ended")


class LimitViewSet(ReportViewSet, report=schemas.LimitReport, serialize=schemas.serialize_limit):
    queryset = schemas.get_limits()
    filterset_class = LimitFilters
    list_description = "Limits, in force and ended, the newest first. A host has the figures that apply on it now."
    retrieve_description = "Read a limit."


class ReservationSerializer(serializers.ModelSerializer):
    host = related_name_field("host")
    release = related_name_field("release")

    class Meta:
        model = Reservation
        fields = ["id", "state", "host", "purpose", "release", "created_at", "expected_end_at", "ended_at"]


class ReservationFilters(filters.FilterSet):
    state = filters.MultipleChoiceFilter(choices=ReservationState.choices, distinct=False)
    host = filters.CharFilter("host__name")


class ReservationViewSet(viewsets.ReadOnlyModelViewSet):
    """Hosts' times for trial jobs alone, the newest first."""

    queryset = Reservation.objects.select_related("host", "release")
    serializer_class = ReservationSerializer
    filterset_class = ReservationFilters
    lookup_value_regex = ID_REGEX


class BreachSerializer(WithClassSerializer, serializers.ModelSerializer):
    class_ = related_name_field("workload_class")
    host = related_name_field("host")

    class Meta:
        model = Breach
        fields = ["id", "host", "action", "is_diverted", "began_at", "short_at", "ended_at", "class_"]


class BreachFilters(ClassFilters):
    open = strict_boolean_filter("ended_at", "isnull", "Open", "Ended")
    host = filters.CharFilter("host__name")


class BreachViewSet(viewsets.ReadOnlyModelViewSet):
    """The times during which a host had lost a limit's margin, the newest first."""

    queryset = Breach.objects.select_related("host", "workload_class")
    serializer_class = BreachSerializer
    filterset_class = BreachFilters
    lookup_value_regex = ID_REGEX

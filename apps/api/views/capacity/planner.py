"""Endpoints for capacity plans, scheduled peaks and autoscaling advice."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import django_filters as filters
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field
from rest_framework import serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.api.filters import ClassFilters
from apps.api.parsers import REASON, Body, parse_body, parse_query
from apps.api.serializers import WithClassSerializer, related_name_field
from apps.api.views.base import ID_REGEX, get_user
from apps.capacity.planner import autoscaling, host_removal, peaks, plans
from apps.capacity.planner.arithmetic import CapacityPlan
from apps.capacity.planner.peak_forecast import PeakOutlook
from apps.core.errors import Invalid
from apps.fleet.models import Host, Peak
from apps.jobspec.validation import validate_model


def _parse_numeric_body(model: type[Body], request: Request) -> Body:
    try:
        return parse_body(model, request)
    except Invalid:
        # A script may send NaN, which is not valid JSON. Parse it leniently, so that the error names the field.
        with suppress(ValueError, RecursionError):
            validate_model(model, json.loads(request.body))
        raise


class PlanView(APIView):
    @extend_schema(request=plans.PlanRequest, responses=CapacityPlan)
    def post(self, request: Request) -> Response:
        """Plan for a peak rate, from typed figures or from a class's approved evidence. It changes nothing."""
        return Response(plans.build_plan(_parse_numeric_body(plans.PlanRequest, request)).model_dump())


class AutoscaleView(APIView):
    @extend_schema(
        parameters=[
            OpenApiParameter("region", str, description="Required where there are several."),
            OpenApiParameter(
                "reserve", float, default=autoscaling.DEFAULT_RESERVE, description="A share of arrivals and peaks."
            ),
            OpenApiParameter("min_hosts", int, default=1),
            OpenApiParameter("max_hosts", int),
        ],
        responses=autoscaling.Scaling,
    )
    def get(self, request: Request) -> Response:
        """The number of hosts that a region should have now, and why."""
        params = parse_query(request, *autoscaling.ScalingRequest.model_fields)
        options = validate_model(autoscaling.ScalingRequest, params)
        return Response(autoscaling.recommend_hosts(options).model_dump())


class HostRemovalView(APIView):
    @extend_schema(responses=host_removal.HostRemoval)
    def get(self, request: Request, name: str) -> Response:
        """Whether a host can be removed now, and what to do first."""
        host = get_object_or_404(Host.objects.select_related("region"), name=name)
        return Response(host_removal.assess_removal(host.region, [host])[0].model_dump())


class PeakSerializer(WithClassSerializer, serializers.ModelSerializer):
    class_ = related_name_field("workload_class")
    region = related_name_field("region")
    lead_time_s = serializers.SerializerMethodField()
    outlook = serializers.SerializerMethodField(allow_null=True, help_text="Null once it has ended.")

    class Meta:
        model = Peak
        fields = ["id", "region", "rate", "warm_from", "starts_at", "ends_at", "lead_time_s", "outlook", "class_"]

    def get_lead_time_s(self, peak: Peak) -> float:
        return (peak.starts_at - peak.warm_from).total_seconds()

    @extend_schema_field(PeakOutlook)  # type: ignore[arg-type]
    def get_outlook(self, peak: Peak) -> dict[str, Any] | None:
        return outlook.model_dump() if (outlook := self._outlooks.get(peak.pk)) else None

    @cached_property
    def _outlooks(self) -> dict[int, PeakOutlook]:
        """Forecast all the peaks of a list at once."""
        instance: Any = self.root.instance
        return peaks.forecast_peaks(instance if isinstance(instance, Sequence) else [instance])


class PeakFilters(ClassFilters):
    region = filters.CharFilter("region__name")


class PeakViewSet(viewsets.ReadOnlyModelViewSet):
    """Times at which a class expects a high rate, the earliest first, and whether the fleet will hold each."""

    queryset = Peak.objects.select_related("workload_class", "region")
    serializer_class = PeakSerializer
    filterset_class = PeakFilters
    ordering = ["starts_at", "id"]
    lookup_value_regex = ID_REGEX

    def filter_queryset(self, queryset: Any) -> Any:
        # The list's filter backend would reject `reason`.
        return queryset if self.action == "destroy" else super().filter_queryset(queryset)

    @extend_schema(request=peaks.PeakRequest, responses={201: PeakSerializer}, parameters=[REASON])
    def create(self, request: Request) -> Response:
        """Schedule a peak. Hosts open the class's groups one lead time before it."""
        body = _parse_numeric_body(peaks.PeakRequest, request)
        peak = peaks.schedule(get_user(request), body, **parse_query(request, "reason"))
        return Response(PeakSerializer(peak).data, status=201)

    @extend_schema(responses={204: None}, parameters=[REASON])
    def destroy(self, request: Request, pk: str) -> Response:
        """Delete a peak."""
        peaks.delete(get_user(request), self.get_object(), **parse_query(request, "reason"))
        return Response(status=204)

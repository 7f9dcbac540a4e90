"""On-call endpoints: status, diagnosis, Prometheus metrics, readings, alerts and incidents."""

from typing import Annotated, Any

import django_filters as filters
from django.http import HttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from pydantic import Field
from rest_framework import viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.api.authentication import get_user
from apps.api.filters import ID_REGEX, ClassFilters, strict_boolean_filter
from apps.api.parsers import parse_body
from apps.api.query_params import parse_query
from apps.api.views.capacity.limits import Comment
from apps.configuration import fleet_status
from apps.configuration.backups import history
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Invalid, NotFound
from apps.core.storage import deletion_queue
from apps.core.storage import health as storage_health
from apps.incidents import markdown_export, prometheus
from apps.incidents import schemas as incident_schemas
from apps.incidents import services as incident_services
from apps.incidents.diagnosis import selectors as diagnosis_selectors
from apps.incidents.models import AlertKind, AlertState, Cause, IncidentState, Reading, Scope
from apps.jobs.admission.parsing import Name
from apps.jobspec.base import Model
from apps.notifications.models import Subscription
from apps.notifications.queue import backlog
from apps.policies.models import WorkloadClass

RequiredComment = Annotated[Comment, Field(min_length=1)]


class StatusView(APIView):
    @extend_schema(responses=incident_schemas.StatusReport)
    def get(self, request: Request) -> Response:
        """Whether the fleet is healthy, what needs a person, and why jobs wait."""
        parse_query(request)
        return Response(incident_schemas.build_status_report(fleet_status.get_status()).as_dict())


class DiagnosisView(APIView):
    @extend_schema(responses=incident_schemas.Why)
    def get(self, request: Request, name: str) -> Response:
        """Where the time of the class's backlog goes, and whether more hosts would help."""
        parse_query(request)
        try:
            workload_class = get_by_name(WorkloadClass.objects.all(), name)
        except Invalid as refusal:
            raise NotFound(str(refusal)) from None
        return Response(
            incident_schemas.build_diagnosis_report(diagnosis_selectors.get_diagnosis(workload_class)).as_dict()
        )


class _MetricsCollector(Collector):
    def collect(self) -> list[Metric]:
        status, deliveries = fleet_status.get_status(), backlog.get_stats()
        failing = {failure.name for failure in status.failing_subscriptions}
        names = Subscription.objects.order_by("name").values_list("name", flat=True)
        by_state: dict[tuple, float | None] = {(state,): count for state, count in deliveries.by_state.items()}
        return [
            *prometheus.collect(status),
            prometheus.build_gauge(
                "subscription_failing",
                "1 while the subscription's deliveries are lost or stuck.",
                ["subscription"],
                {(name,): int(name in failing) for name in names},
            ),
            prometheus.build_gauge("deliveries", "Notifications that are kept, by state.", ["state"], by_state),
            prometheus.build_gauge(
                "delivery_age_seconds", "The wait of the oldest that is due.", [], {(): deliveries.oldest_due_s}
            ),
            prometheus.build_gauge(
                "backup_age_seconds", "The age of the latest successful backup.", [], {(): history.get_latest_age_s()}
            ),
            prometheus.build_gauge(
                "storage_failed_deletions",
                "Expired files that could not be deleted.",
                [],
                {(): deletion_queue.count_failed()},
            ),
            prometheus.build_gauge(
                "storage_missing_permission",
                "1 for each permission that the bucket cleanup needs and S3 denies.",
                ["permission"],
                {(permission,): 1 for permission in storage_health.get_missing_permissions()},
            ),
        ]


class MetricsView(APIView):
    @extend_schema(exclude=True)
    def get(self, request: Request) -> HttpResponse:
        registry = CollectorRegistry()
        registry.register(_MetricsCollector())
        return HttpResponse(generate_latest(registry), content_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Listing(viewsets.GenericViewSet):
    lookup_value_regex = ID_REGEX

    def page(self, as_document: Any) -> Response:
        rows = self.paginate_queryset(self.filter_queryset(self.get_queryset())) or []
        return self.get_paginated_response([as_document(row).as_dict() for row in rows])


class ReadingFilters(filters.FilterSet):
    scope = filters.ChoiceFilter(choices=Scope.choices)
    subject = filters.CharFilter()
    is_summary = strict_boolean_filter("is_summary", "exact", "Summaries", "Readings")
    after = filters.IsoDateTimeFilter("at", "gte")
    before = filters.IsoDateTimeFilter("at", "lt")


class ReadingViewSet(_Listing):
    queryset = Reading.objects.all()
    filterset_class = ReadingFilters

    @extend_schema(responses=incident_schemas.ReadingReport)
    def list(self, request: Request) -> Response:
        """The history of signals, the newest first."""
        return self.page(incident_schemas.build_reading_report)


class ScopeFilters(ClassFilters):
    host = filters.CharFilter("host__name")


class AlertFilters(ScopeFilters):
    state = filters.ChoiceFilter(choices=AlertState.choices)
    kind = filters.ChoiceFilter(choices=AlertKind.choices)


class AlertViewSet(_Listing):
    queryset = incident_schemas.get_alerts()
    filterset_class = AlertFilters

    @extend_schema(responses=incident_schemas.AlertReport)
    def list(self, request: Request) -> Response:
        """Alerts, open and cleared, the newest first."""
        return self.page(incident_schemas.build_alert_report)

    @extend_schema(responses=incident_schemas.AlertReport)
    def retrieve(self, request: Request, pk: str) -> Response:
        """Read an alert."""
        return Response(incident_schemas.build_alert_report(self.get_object()).as_dict())


class IncidentFilters(ScopeFilters):
    state = filters.MultipleChoiceFilter(choices=IncidentState.choices, distinct=False)
    cause = filters.ChoiceFilter(choices=Cause.choices)
    open = strict_boolean_filter("closed_at", "isnull", "Open", "Closed")


class NewIncident(Model):
    """Give `class` or `host`."""

    class_: Name | None = Field(None, alias="class")
    host: Name | None = None
    reason: RequiredComment


class IncidentNote(Model):
    text: RequiredComment


class IncidentReview(Model):
    reason: RequiredComment
    """What you found."""


class Authorisation(Model):
    comment: Comment = ""


class IncidentViewSet(_Listing):
    queryset = incident_schemas.get_incidents()
    filterset_class = IncidentFilters

    @extend_schema(responses=incident_schemas.IncidentReport)
    def list(self, request: Request) -> Response:
        """Incidents, the newest first."""
        return self.page(incident_schemas.build_incident_report)

    @extend_schema(responses=incident_schemas.Story)
    def retrieve(self, request: Request, pk: str) -> Response:
        """An incident with its timeline, and what its recovery has yet to show."""
        return Response(incident_schemas.build_incident_detail(self.get_object()).as_dict())

    @extend_schema(request=NewIncident, responses={201: incident_schemas.Story})
    def create(self, request: Request) -> Response:
        """Open one by hand. It stops the admission of the class or the host until it is reviewed."""
        parse_query(request)
        body = parse_body(NewIncident, request)
        incident = incident_services.declare(
            get_user(request), incident_services.get_scope_by_name(body.class_, body.host), body.reason
        )
        return Response(incident_schemas.build_incident_detail(incident).as_dict(), status=201)

    def _act(self, request: Request, service: Any, body: type[Model]) -> Response:
        parse_query(request)
        service(get_user(request), incident := self.get_object(), **parse_body(body, request).model_dump())
        return Response(incident_schemas.build_incident_detail(incident).as_dict())

    @extend_schema(request=IncidentNote, responses=incident_schemas.Story)
    @action(detail=True, methods=["post"], filter_backends=[])
    def notes(self, request: Request, pk: str) -> Response:
        """Add a note to the timeline."""
        return self._act(request, incident_services.add_note, IncidentNote)

    @extend_schema(request=IncidentReview, responses=incident_schemas.Story)
    @action(detail=True, methods=["post"], filter_backends=[])
    def review(self, request: Request, pk: str) -> Response:
        """Let a held host, or what was opened by hand, begin its recovery."""
        return self._act(request, incident_services.review, IncidentReview)

    @extend_schema(request=Authorisation, responses=incident_schemas.Story)
    @action(detail=True, methods=["post"], filter_backends=[])
    def authorise(self, request: Request, pk: str) -> Response:
        """Restore the normal limit, and close it. 409 `recovery_not_shown` until every check is met."""
        return self._act(request, incident_services.authorise, Authorisation)

    @extend_schema(responses={(200, "text/markdown"): OpenApiTypes.STR})
    @action(detail=True, url_path="export.md", filter_backends=[])
    def export(self, request: Request, pk: str) -> HttpResponse:
        """The whole story as Markdown."""
        parse_query(request)
        return HttpResponse(
            markdown_export.render_incident(self.get_object()), content_type="text/markdown; charset=utf-8"
        )

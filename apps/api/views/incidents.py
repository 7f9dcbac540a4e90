"""On-call endpoints: status, diagnosis, Prometheus metrics, readings, alerts and incidents."""

from typing import Annotated

import django_filters as filters
from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import Field
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.api.filters import ClassFilters, strict_boolean_filter
from apps.api.parsers import parse_body, parse_query
from apps.api.views.base import BaseViewSet, Comment, ReportViewSet, get_by_name_or_404, get_user, post_action
from apps.configuration import fleet_status, prometheus
from apps.incidents import schemas, services
from apps.incidents.diagnosis.selectors import get_diagnosis
from apps.incidents.models import AlertKind, AlertState, Cause, IncidentState, Reading, Scope
from apps.incidents.sections import export_markdown
from apps.jobs.admission.parsing import Name
from apps.jobspec.base import Model
from apps.policies.models import WorkloadClass

RequiredComment = Annotated[Comment, Field(min_length=1)]


class StatusView(APIView):
    @extend_schema(responses=schemas.StatusReport)
    def get(self, request: Request) -> Response:
        """Whether the fleet is healthy, what needs a person, and why jobs wait."""
        parse_query(request)
        return Response(schemas.build_status_report(fleet_status.get_status()).as_dict())


class DiagnosisView(APIView):
    @extend_schema(responses=schemas.Why)
    def get(self, request: Request, name: str) -> Response:
        """Where the time of the class's backlog goes, and whether more hosts would help."""
        parse_query(request)
        diagnosis = get_diagnosis(get_by_name_or_404(WorkloadClass.objects.all(), name))
        return Response(schemas.Why.model_validate(diagnosis).as_dict())


class MetricsView(APIView):
    @extend_schema(exclude=True)
    def get(self, request: Request) -> HttpResponse:
        return HttpResponse(prometheus.render_metrics(), content_type=CONTENT_TYPE_PLAIN_0_0_4)


class ReadingFilters(filters.FilterSet):
    scope = filters.ChoiceFilter(choices=Scope.choices)
    subject = filters.CharFilter()
    is_summary = strict_boolean_filter("is_summary", "exact", "Summaries", "Readings")
    after = filters.IsoDateTimeFilter("at", "gte")
    before = filters.IsoDateTimeFilter("at", "lt")


class ReadingViewSet(BaseViewSet):
    queryset = Reading.objects.all()
    filterset_class = ReadingFilters

    @extend_schema(responses=schemas.ReadingReport)
    def list(self, request: Request) -> Response:
        """The history of signals, the newest first."""
        return self.list_response(schemas.build_reading_report)


class ScopeFilters(ClassFilters):
    host = filters.CharFilter("host__name")


class AlertFilters(ScopeFilters):
    state = filters.ChoiceFilter(choices=AlertState.choices)
    kind = filters.ChoiceFilter(choices=AlertKind.choices)


class AlertViewSet(ReportViewSet, report=schemas.AlertReport, serialize=schemas.build_alert_report):
    queryset = schemas.get_alerts()
    filterset_class = AlertFilters
    list_description = "Alerts, open and cleared, the newest first."
    retrieve_description = "Read an alert."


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


class IncidentViewSet(ReportViewSet, report=schemas.Story, serialize=schemas.build_incident_detail):
    queryset = schemas.get_incidents()
    filterset_class = IncidentFilters
    retrieve_description = "An incident with its timeline, and what its recovery has yet to show."

    @extend_schema(responses=schemas.IncidentReport)
    def list(self, request: Request) -> Response:
        """Incidents, the newest first."""
        return self.list_response(schemas.build_incident_report)

    @extend_schema(request=NewIncident, responses={201: schemas.Story})
    def create(self, request: Request) -> Response:
        """Open one by hand. It stops the admission of the class or the host until it is reviewed."""
        parse_query(request)
        body = parse_body(NewIncident, request)
        scope = services.get_scope_by_name(body.class_, body.host)
        incident = services.declare(get_user(request), scope, body.reason)
        return Response(schemas.build_incident_detail(incident).as_dict(), status=201)

    @post_action(request=IncidentNote, responses=schemas.Story)
    def notes(self, request: Request, pk: str) -> Response:
        """Add a note to the timeline."""
        return self.call_service(services.add_note, IncidentNote)

    @post_action(request=IncidentReview, responses=schemas.Story)
    def review(self, request: Request, pk: str) -> Response:
        """Let a held host, or what was opened by hand, begin its recovery."""
        return self.call_service(services.review, IncidentReview)

    @post_action(request=Authorisation, responses=schemas.Story)
    def authorise(self, request: Request, pk: str) -> Response:
        """Restore the normal limit, and close it. 409 `recovery_not_shown` until every check is met."""
        return self.call_service(services.authorise, Authorisation)

    @extend_schema(responses={(200, "text/markdown"): str})
    @action(detail=True, url_path="export.md", filter_backends=[])
    def export(self, request: Request, pk: str) -> HttpResponse:
        """The whole story as Markdown."""
        parse_query(request)
        return HttpResponse(export_markdown(self.get_object()), content_type="text/markdown; charset=utf-8")

"""Endpoints for comparisons, canaries and promotions. The release endpoints create them, and none can be edited."""

from typing import Any

import django_filters as filters
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.decorators import action
from rest_framework.generics import get_object_or_404
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.filters import ClassRegionReleaseFilters
from apps.api.parsers import parse_query
from apps.api.views.base import ID_REGEX, Comment, ReportViewSet, get_user, post_action
from apps.api.views.jobs import DOWNLOAD_RESPONSES
from apps.api.views.releases import Reasoned
from apps.jobs.artifacts import downloads
from apps.jobspec.base import Model
from apps.rollouts import schemas
from apps.rollouts.comparison import output_samples
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.models import CanaryState, Comparison, ComparisonState
from apps.rollouts.promotion import canaries
from apps.rollouts.promotion import services as promotion_services


class NewAcceptance(Model):
    reason: Comment
    """Why the regression is worth it."""


class ComparisonFilters(ClassRegionReleaseFilters):
    state = filters.MultipleChoiceFilter(choices=ComparisonState.choices, distinct=False)


class ComparisonViewSet(ReportViewSet, report=schemas.ComparisonReport):
    queryset = schemas.get_comparisons().defer("document")
    filterset_class = ComparisonFilters
    retrieve_description = "Read a comparison. While it runs, it has the blocks so far."

    @extend_schema(responses=schemas.ComparisonSummary)
    def list(self, request: Request) -> Response:
        """Comparisons without their findings, the newest first."""
        return self.list_response(schemas.serialize_comparison_summary)

    def serialize(self, comparison: Comparison) -> dict[str, Any]:
        return schemas.serialize_comparison(get_user(self.request), comparison)

    @post_action(request=None, responses=schemas.ComparisonReport)
    def cancel(self, request: Request, pk: str) -> Response:
        """Stop a comparison, and return its host to service. Repeating it is harmless."""
        return self.call_service(comparison_services.cancel)

    @post_action(request=NewAcceptance, responses=schemas.ComparisonReport)
    def accept(self, request: Request, pk: str) -> Response:
        """Take a measured regression, as the class's owner. First a limit must be approved on the candidate."""
        return self.call_service(promotion_services.accept_regression, NewAcceptance)

    @extend_schema(parameters=[OpenApiParameter("file", int, "path")], responses=DOWNLOAD_RESPONSES)
    @action(detail=True, url_path=f"files/(?P<file>{ID_REGEX})", filter_backends=[])
    def download(self, request: Request, pk: str, file: str) -> Any:
        """Download one of its `files`, as its class's owner or an admin."""
        parse_query(request)
        row = get_object_or_404(output_samples.get_shown_files(get_user(request), self.get_object()), pk=file)
        return downloads.build_response(row.as_artifact())


class CanaryFilters(ClassRegionReleaseFilters):
    state = filters.MultipleChoiceFilter(choices=CanaryState.choices, distinct=False)


class CanaryViewSet(ReportViewSet, report=schemas.CanaryReport, serialize=schemas.serialize_canary):
    queryset = schemas.get_canaries()
    filterset_class = CanaryFilters
    list_description = "Canaries, the newest first."
    retrieve_description = "Read a canary, with its live figures beside those of the active release."

    @post_action(request=Reasoned, responses=schemas.CanaryReport)
    def stop(self, request: Request, pk: str) -> Response:
        """End a canary. Its groups finish the jobs that they have."""
        return self.call_service(canaries.stop, Reasoned)


class PromotionViewSet(ReportViewSet, report=schemas.PromotionReport, serialize=schemas.serialize_promotion):
    queryset = schemas.get_promotions()
    filterset_class = ClassRegionReleaseFilters
    list_description = "Promotions and rollbacks, the newest first."
    retrieve_description = "Read a promotion, with the evidence, reviewer, limits and rollback threshold that it had."

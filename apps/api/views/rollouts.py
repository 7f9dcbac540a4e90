"""Endpoints for comparisons, canaries and promotions. The release endpoints create them, and none can be edited."""

from typing import Any

import django_filters as filters
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.decorators import action
from rest_framework.generics import get_object_or_404
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.filters import ClassRegionReleaseFilters
from apps.api.parsers import parse_body, parse_query, require_empty_request
from apps.api.views.base import ID_REGEX, BaseViewSet, Comment, get_user, post_action
from apps.api.views.jobs import DOWNLOAD_RESPONSES
from apps.api.views.releases import Reasoned
from apps.jobs.artifacts import downloads
from apps.jobspec.base import Model
from apps.rollouts import schemas
from apps.rollouts.comparison import output_samples
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.models import CanaryState, ComparisonState
from apps.rollouts.promotion import canaries
from apps.rollouts.promotion import services as promotion_services


class NewAcceptance(Model):
    reason: Comment
    """Why the regression is worth it."""


class ComparisonFilters(ClassRegionReleaseFilters):
    state = filters.MultipleChoiceFilter(choices=ComparisonState.choices, distinct=False)


class ComparisonViewSet(BaseViewSet):
    queryset = schemas.get_comparisons().defer("document")
    filterset_class = ComparisonFilters

    @extend_schema(responses=schemas.ComparisonSummary)
    def list(self, request: Request) -> Response:
        """Comparisons without their findings, the newest first."""
        return self.list_response(schemas.serialize_comparison_summary)

    @extend_schema(responses=schemas.ComparisonReport)
    def retrieve(self, request: Request, pk: str) -> Response:
        """Read a comparison. While it runs, it has the blocks so far."""
        return Response(schemas.serialize_comparison(get_user(request), self.get_object()))

    @post_action(request=None, responses=schemas.ComparisonReport)
    def cancel(self, request: Request, pk: str) -> Response:
        """Stop a comparison, and return its host to service. Repeating it is harmless."""
        require_empty_request(request)
        comparison_services.cancel(get_user(request), comparison := self.get_object())
        return Response(schemas.serialize_comparison(get_user(request), comparison))

    @post_action(request=NewAcceptance, responses=schemas.ComparisonReport)
    def accept(self, request: Request, pk: str) -> Response:
        """Take a measured regression, as the class's owner. First a limit must be approved on the candidate."""
        parse_query(request)
        comparison = self.get_object()
        promotion_services.accept_regression(get_user(request), comparison, parse_body(NewAcceptance, request).reason)
        return Response(schemas.serialize_comparison(get_user(request), comparison))

    @extend_schema(parameters=[OpenApiParameter("file", int, "path")], responses=DOWNLOAD_RESPONSES)
    @action(detail=True, url_path=f"files/(?P<file>{ID_REGEX})", filter_backends=[])
    def download(self, request: Request, pk: str, file: str) -> Any:
        """Download one of its `files`, as its class's owner or an admin."""
        parse_query(request)
        row = get_object_or_404(output_samples.get_shown_files(get_user(request), self.get_object()), pk=file)
        return downloads.build_response(row.as_artifact())


class CanaryFilters(ClassRegionReleaseFilters):
    state = filters.MultipleChoiceFilter(choices=CanaryState.choices, distinct=False)


class CanaryViewSet(BaseViewSet):
    queryset = schemas.get_canaries()
    filterset_class = CanaryFilters

    @extend_schema(responses=schemas.CanaryReport)
    def list(self, request: Request) -> Response:
        """Canaries, the newest first."""
        return self.list_response(schemas.serialize_canary)

    @extend_schema(responses=schemas.CanaryReport)
    def retrieve(self, request: Request, pk: str) -> Response:
        """Read a canary, with its live figures beside those of the active release."""
        return Response(schemas.serialize_canary(self.get_object()))

    @post_action(request=Reasoned, responses=schemas.CanaryReport)
    def stop(self, request: Request, pk: str) -> Response:
        """End a canary. Its groups finish the jobs that they have."""
        parse_query(request)
        canaries.stop(get_user(request), canary := self.get_object(), parse_body(Reasoned, request).reason)
        return Response(schemas.serialize_canary(canary))


class PromotionViewSet(BaseViewSet):
    queryset = schemas.get_promotions()
    filterset_class = ClassRegionReleaseFilters

    @extend_schema(responses=schemas.PromotionReport)
    def list(self, request: Request) -> Response:
        """Promotions and rollbacks, the newest first."""
        return self.list_response(schemas.serialize_promotion)

    @extend_schema(responses=schemas.PromotionReport)
    def retrieve(self, request: Request, pk: str) -> Response:
        """Read a promotion, with the evidence, reviewer, limits and rollback threshold that it had."""
        return Response(schemas.serialize_promotion(self.get_object()))

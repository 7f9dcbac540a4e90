"""Endpoints for recurring jobs."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.authentication import get_user
from apps.api.filters import ClassFilters
from apps.api.views.policy.base import EntryViewSet, entry_viewset
from apps.jobs import recurring


class FiringOutcomeSerializer(serializers.Serializer):
    identity = serializers.CharField(allow_null=True)
    outcome = serializers.ChoiceField([recurring.QUEUED, recurring.SKIPPED, recurring.REFUSED])
    job = serializers.UUIDField(allow_null=True, help_text="The job that was queued, or the one that was still open.")
    code = serializers.CharField(allow_null=True, help_text="Why it was refused.")
    message = serializers.CharField(allow_null=True, help_text="Only for the class's owner and admins.")


class RecurringJobStatusSerializer(serializers.Serializer):
    next_at = serializers.DateTimeField(allow_null=True)
    last_at = serializers.DateTimeField(allow_null=True)
    last_outcomes = FiringOutcomeSerializer(many=True)


@entry_viewset("recurring_jobs")
class RecurringJobViewSet(EntryViewSet):
    """Jobs that are submitted on a schedule."""

    filterset_class = ClassFilters

    @extend_schema(responses=RecurringJobStatusSerializer)
    @action(detail=True)
    def status(self, request: Request, name: str) -> Response:
        """When it fires next, and what its last firing did."""
        row = self.get_object()
        times = {"next_at": row.next_at, "last_at": row.last_at}
        outcomes = recurring.get_last_outcomes(get_user(request), row)
        return Response(RecurringJobStatusSerializer(times | {"last_outcomes": outcomes}).data)

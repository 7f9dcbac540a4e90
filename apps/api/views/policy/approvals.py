"""Endpoints that list, grant and revoke profile approvals."""

import django_filters as filters
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.filters import ClassRegionReleaseFilters, strict_boolean_filter
from apps.api.parsers import REASON, parse_body, parse_query
from apps.api.serializers import WithClassSerializer, related_name_field
from apps.api.views.base import ID_REGEX, get_user, post_action
from apps.configuration.entries.kinds.approvals import ApprovalRequest, approve_one
from apps.policies import profile_approvals
from apps.policies.models import ProfileApproval


class ApprovalSerializer(WithClassSerializer, serializers.ModelSerializer):
    class_ = related_name_field("workload_class")
    profile = related_name_field("profile")
    region = related_name_field("region")
    release = related_name_field("release")
    approved_by = serializers.CharField(source="approved_by.username")
    ended_by = serializers.CharField(source="ended_by.username", allow_null=True)

    class Meta:
        model = ProfileApproval
        fields = [
            *("id", "profile", "region", "release"),
            *("approved_by", "approved_at", "ended_by", "ended_at", "end_reason", "class_"),
        ]


class ApprovalFilters(ClassRegionReleaseFilters):
    in_force = strict_boolean_filter("ended_at", "isnull", "In force", "Ended")
    profile = filters.CharFilter("profile__name")


class ApprovalViewSet(viewsets.ReadOnlyModelViewSet):
    """Which profiles may run where, and which once could. The newest first."""

    queryset = ProfileApproval.objects.select_related(
        "profile", "workload_class", "region", "release", "approved_by", "ended_by"
    )
    serializer_class = ApprovalSerializer
    filterset_class = ApprovalFilters
    lookup_value_regex = ID_REGEX

    @extend_schema(request=ApprovalRequest, responses={201: ApprovalSerializer}, parameters=[REASON])
    def create(self, request: Request) -> Response:
        """Approve a profile for a class, a region and one release."""
        body = parse_body(ApprovalRequest, request)
        approval = approve_one(get_user(request), body, **parse_query(request, "reason"))
        return Response(ApprovalSerializer(approval).data, status=201)

    @post_action(request=None, parameters=[REASON])
    def revoke(self, request: Request, pk: str) -> Response:
        """End an approval. Queued jobs that needed it fail when their turn comes."""
        approval = self.get_object()
        profile_approvals.revoke(get_user(request), approval, **parse_query(request, "reason"))
        return Response(ApprovalSerializer(approval).data)

"""Endpoints for regions, routes, isolation policies, profiles, classes, recurring jobs, provider groups and users."""

from typing import Any, Literal

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.filters import ClassFilters
from apps.api.pagination import ListPagination
from apps.api.parsers import REASON, parse_body, parse_query
from apps.api.views.base import get_user, post_action
from apps.api.views.capacity.limits import Lowered, Lowering
from apps.api.views.controls import control_action
from apps.api.views.events import EventSerializer
from apps.api.views.policy.base import EntryViewSet
from apps.capacity import schemas as capacity_schemas
from apps.capacity.limits import services as limit_services
from apps.configuration.entries.kinds.class_schema import ClassEntry
from apps.configuration.entries.kinds.users import UserEntry
from apps.core.auth import accounts
from apps.core.errors import Invalid
from apps.core.states import Mode
from apps.jobs import recurring, route_stats
from apps.jobs.controls import Control
from apps.jobspec.base import Model
from apps.policies import audit, grants
from apps.policies.models import WorkloadClass


class RegionViewSet(EntryViewSet, key="regions"):
    """The places where hosts run."""


class WindowSerializer(serializers.Serializer):
    attempts = serializers.IntegerField(help_text="Those that started within the window and have ended.")
    succeeded = serializers.IntegerField()
    errors = serializers.DictField(child=serializers.IntegerField(), help_text="By kind.")  # type: ignore[assignment]
    connections = serializers.IntegerField()
    connections_failed = serializers.IntegerField()
    connections_denied = serializers.IntegerField()
    mean_connect_ms = serializers.FloatField(allow_null=True)


class RouteStatsSerializer(serializers.Serializer):
    hour = WindowSerializer()
    day = WindowSerializer()


class RouteViewSet(EntryViewSet, key="routes"):
    """The regions' ways out."""

    @extend_schema(responses=RouteStatsSerializer)
    @action(detail=True)
    def stats(self, request: Request, name: str) -> Response:
        """Outcomes and connect times, over the last hour and the last day."""
        return Response(RouteStatsSerializer(route_stats.get_by_window(self.get_object())).data)


class IsolationPolicyViewSet(EntryViewSet, key="isolation_policies"):
    """What the jobs of a class may share."""


class ProfileViewSet(EntryViewSet, key="profiles"):
    """What a page sees of the device."""


class ClassWithMode(ClassEntry):
    """A kind of work."""

    mode: Literal["serving", "paused", "draining"]
    """It is not policy: only `pause`, `drain` and `resume` change it."""


class ClassViewSet(EntryViewSet, key="classes", response_schema=ClassWithMode):
    """Workload classes."""

    pause = control_action(WorkloadClass, Control.PAUSE, ClassWithMode)
    resume = control_action(WorkloadClass, Control.RESUME, ClassWithMode)
    drain = control_action(WorkloadClass, Control.DRAIN, ClassWithMode)

    def serialize(self, row: WorkloadClass) -> dict[str, Any]:
        return super().serialize(row) | {"mode": row.mode}

    def parse_entry(self, request: Request, row: WorkloadClass | None = None) -> Any:
        """Drop an unchanged `mode`, so that a client can send back the class that it read."""
        entry, mode = super().parse_entry(request), row.mode if row else Mode.SERVING
        if isinstance(entry, dict) and entry.pop("mode", mode) != mode:
            raise Invalid("It is not policy. POST to the class's `pause`, `drain` or `resume`.", "mode")
        return entry

    @post_action(url_path="lower-limit", request=Lowering, responses=Lowered, parameters=[REASON])
    def lower_limit(self, request: Request, name: str) -> Response:
        """Cap every limit of the class at once, with no approval. Only an approval raises one again."""
        caps, reason = parse_body(Lowering, request).model_dump(), parse_query(request, "reason").get("reason", "")
        lowered = limit_services.lower_limits(get_user(request), self.get_object(), reason=reason, **caps)
        return Response({"results": [capacity_schemas.serialize_limit(limit) for limit in lowered]})

    @extend_schema(responses=EventSerializer(many=True))
    @action(detail=True)
    def history(self, request: Request, name: str) -> Response:
        """What people decided about the class and its approvals, the newest first."""
        pages = ListPagination()
        page = pages.paginate_queryset(self.filter_queryset(audit.get_class_history(self.get_object())), request)
        return pages.get_paginated_response(EventSerializer(page, many=True).data)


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


class RecurringJobViewSet(EntryViewSet, key="recurring_jobs"):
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


class FromGroups(Model):
    roles: list[str]
    submits_to: list[str]


class UserState(UserEntry):
    from_groups: FromGroups | None = None
    """What a person from the provider holds. It is not a part of the entry."""


class ProviderGroupViewSet(EntryViewSet, key="provider_groups"):
    """The roles that groups at the sign-on provider give. A change reaches their people at once."""


class UserViewSet(EntryViewSet, key="users", response_schema=UserState):
    """People and programs, with their roles. They are disabled, never deleted."""

    http_method_names = ["get", "head", "post", "patch"]

    def serialize(self, row: Any) -> dict[str, Any]:
        from_groups = {"from_groups": grants.get_roles(row)._asdict()} if accounts.get_provider_account(row) else {}
        return super().serialize(row) | from_groups

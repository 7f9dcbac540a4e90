"""Endpoints for regions, routes, isolation policies, profiles, classes, provider groups and users."""

from typing import Any, Literal

from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.authentication import get_user
from apps.api.pagination import ListPagination
from apps.api.parsers import parse_body
from apps.api.query_params import REASON, parse_query
from apps.api.serializers.policy import RouteStatsSerializer
from apps.api.views.base import post_action
from apps.api.views.capacity.limits import Lowered, Lowering
from apps.api.views.controls import control_action
from apps.api.views.events import EventSerializer
from apps.api.views.policy.base import EntryViewSet, entry_viewset
from apps.capacity import schemas as capacity_schemas
from apps.capacity.limits import services as limit_services
from apps.configuration.entries.kinds.class_schema import ClassEntry
from apps.configuration.entries.kinds.users import UserEntry
from apps.core.auth import accounts
from apps.core.errors import Invalid
from apps.core.states import Mode
from apps.jobs import route_stats
from apps.jobs.controls import Control
from apps.jobspec.base import Model
from apps.policies import audit, grants
from apps.policies.models import WorkloadClass


@entry_viewset("regions")
class RegionViewSet(EntryViewSet):
    """The places where hosts run."""


@entry_viewset("routes")
class RouteViewSet(EntryViewSet):
    """The regions' ways out."""

    @extend_schema(responses=RouteStatsSerializer)
    @action(detail=True)
    def stats(self, request: Request, name: str) -> Response:
        """Outcomes and connect times, over the last hour and the last day."""
        return Response(RouteStatsSerializer(route_stats.get_by_window(self.get_object())).data)


@entry_viewset("isolation_policies")
class IsolationPolicyViewSet(EntryViewSet):
    """What the jobs of a class may share."""


@entry_viewset("profiles")
class ProfileViewSet(EntryViewSet):
    """What a page sees of the device."""


class ClassWithMode(ClassEntry):
    """A kind of work."""

    mode: Literal["serving", "paused", "draining"]
    """It is not policy: only `pause`, `drain` and `resume` change it."""


@entry_viewset("classes", ClassWithMode)
class ClassViewSet(EntryViewSet):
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


class FromGroups(Model):
    roles: list[str]
    submits_to: list[str]


class UserState(UserEntry):
    from_groups: FromGroups | None = None
    """What a person from the provider holds. It is not a part of the entry."""


@entry_viewset("provider_groups")
class ProviderGroupViewSet(EntryViewSet):
    """The roles that groups at the sign-on provider give. A change reaches their people at once."""


@entry_viewset("users", UserState)
class UserViewSet(EntryViewSet):
    """People and programs, with their roles. They are disabled, never deleted."""

    http_method_names = ["get", "head", "post", "patch"]

    def serialize(self, row: Any) -> dict[str, Any]:
        from_groups = {"from_groups": grants.get_roles(row)._asdict()} if accounts.get_provider_account(row) else {}
        return super().serialize(row) | from_groups

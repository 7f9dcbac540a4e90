"""Endpoints that compare, canary, promote and roll back releases."""

from typing import Annotated

import django_filters as filters
from django.http import HttpResponseBase
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import Field
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api import problems
from apps.api.parsers import parse_body, parse_confirm, parse_query
from apps.api.views.base import NAME_REGEX, Comment, ReportViewSet, get_user, post_action
from apps.api.views.capacity.measurements import CONFIRM
from apps.jobspec.base import Model, Name
from apps.policies.models import Region, Release, ReleaseState, WorkloadClass
from apps.rollouts import gate_schemas, schemas
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.models import Threshold
from apps.rollouts.promotion import services as promotion_services
from apps.rollouts.promotion.rollback import roll_back
from apps.rollouts.releases import candidates
from apps.rollouts.releases.active_release import get_class_and_region

CONFIRM_FEWER_HOSTS = OpenApiParameter(
    "confirm", bool, description="Also if fewer hosts hold it than serve the class now."
)
CLASS_AND_REGION = [OpenApiParameter(name, str, description=f"Only this {name}.") for name in ("class", "region")]


class Reasoned(Model):
    reason: Comment = ""
    """Why, for the record."""


class ForClasses(Model):
    class_: Name | None = Field(None, alias="class")
    """By default, every class."""
    region: Name | None = None
    """By default, every region."""

    def get_scope(self) -> tuple[WorkloadClass | None, Region | None]:
        return get_class_and_region(self.class_, self.region)


class NewComparison(ForClasses):
    quick: bool = False
    """Each takes 2 minutes at most."""


class ReleaseChange(Reasoned, ForClasses):
    pass


class NewCanary(ReleaseChange):
    groups: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """One to a host. By default, one for each host shape."""
    for_evidence: bool = False
    """The class's owner lets live jobs stand in for trial jobs."""
    failure_rise: float = Threshold.failure_rise
    """It is drained if this much larger a share of jobs fails."""
    slowdown: float = Threshold.slowdown
    """It is drained if its p95 is longer by this share."""


class ReleaseFilters(filters.FilterSet):
    state = filters.ChoiceFilter(choices=ReleaseState.choices)


# It cannot add or edit a release, because a browser's path would let the caller run any program.
class ReleaseViewSet(ReportViewSet, report=schemas.ReleaseReport, serialize=schemas.serialize_release):
    queryset = Release.objects.all()
    filterset_class = ReleaseFilters
    lookup_field, lookup_value_regex = "name", NAME_REGEX
    retrieve_description = "Read a release, with the hosts that hold it and where each class stands."

    @extend_schema(responses=schemas.ReleaseReport)
    def list(self, request: Request) -> Response:
        """Browser builds with their launch options, the newest first."""
        return self.get_paginated_response(schemas.serialize_releases(self.get_page()))

    @extend_schema(parameters=CLASS_AND_REGION, responses=gate_schemas.GateReport)
    @action(detail=True, filter_backends=[])
    def gate(self, request: Request, name: str) -> Response:
        """Each class's checklist, with the fix for whatever is missing."""
        params = parse_query(request, "class", "region")
        scope = get_class_and_region(params.get("class"), params.get("region"))
        return Response(gate_schemas.serialize_gate(get_user(request), self.get_object(), *scope))

    @post_action(request=NewComparison, parameters=[CONFIRM], responses={202: schemas.Compared})
    def compare(self, request: Request, name: str) -> HttpResponseBase:
        """Compare it with the active release. A host takes no other work until its comparisons end."""
        confirmed, body = parse_confirm(request), parse_body(NewComparison, request)
        user, release, scope = get_user(request), self.get_object(), body.get_scope()
        if not confirmed:
            proposal = comparison_services.propose(user, release, *scope, quick=body.quick)
            return problems.confirmation_response(proposal.notices)
        started, skipped = comparison_services.start(user, release, *scope, quick=body.quick, confirmed=True)
        return Response(schemas.serialize_comparison_results(user, started, skipped), status=202)

    @post_action(url_path="approve-profiles", request=ForClasses, responses=schemas.ProfilesApproved)
    def approve_profiles(self, request: Request, name: str) -> Response:
        """Approve on it each profile that is approved on the active release."""
        parse_query(request)
        scope = parse_body(ForClasses, request).get_scope()
        outcome = promotion_services.approve_profiles(get_user(request), self.get_object(), *scope)
        return Response(schemas.serialize_profile_approvals(outcome))

    @post_action(request=NewCanary, responses={201: schemas.Canaries})
    def canary(self, request: Request, name: str) -> Response:
        """Give it a few groups beside the active release. It passes the same gate as a promotion."""
        parse_query(request)
        body = parse_body(NewCanary, request)
        options = body.model_dump(include={"groups", "for_evidence", "reason"})
        options["threshold"] = Threshold(body.failure_rise, body.slowdown)
        outcome = promotion_services.start_canaries(get_user(request), self.get_object(), *body.get_scope(), **options)
        return Response(schemas.serialize_canary_results(outcome), status=201)

    @post_action(request=ReleaseChange, parameters=[CONFIRM_FEWER_HOSTS], responses=schemas.Promotions)
    def promote(self, request: Request, name: str) -> Response:
        """Make it active for each class whose gate passes. The others are `held`.

        If none passes, the answer is 409 `gate_blocked`, `evidence_stale` or `evidence_missing`.
        """
        confirmed, body = parse_confirm(request), parse_body(ReleaseChange, request)
        user, release, scope = get_user(request), self.get_object(), body.get_scope()
        outcome = promotion_services.promote(user, release, *scope, reason=body.reason, confirmed=confirmed)
        return Response(schemas.serialize_promotion_results(outcome))

    def _roll_back(self, request: Request, release: Release | None) -> Response:
        parse_query(request)
        body = parse_body(ReleaseChange, request)
        outcome = roll_back(get_user(request), release, *body.get_scope(), reason=body.reason)
        return Response(schemas.serialize_promotion_results(outcome))

    @post_action(request=ReleaseChange, responses=schemas.Promotions)
    def rollback(self, request: Request, name: str) -> Response:
        """Take back its promotions: each class returns to the release before, with its limits."""
        return self._roll_back(request, self.get_object())

    @post_action(
        detail=False,
        url_path="rollback",
        operation_id="releases_rollback_latest",
        request=ReleaseChange,
        responses=schemas.Promotions,
    )
    def rollback_latest(self, request: Request) -> Response:
        """Roll back the release that was promoted last."""
        return self._roll_back(request, None)

    @post_action(request=Reasoned, responses=schemas.ReleaseReport)
    def discard(self, request: Request, name: str) -> Response:
        """Retire a candidate, which ends its reminders."""
        return self.call_service(candidates.discard, Reasoned)

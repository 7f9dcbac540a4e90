"""Endpoints for identities, with their sessions and secrets."""

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.authentication import get_user
from apps.api.filters import ClassFilters
from apps.api.parsers import parse_body
from apps.api.query_params import parse_query, require_empty_request
from apps.api.serializers.policy import IdentityStatusSerializer, ImportedSerializer
from apps.api.views.base import post_action
from apps.api.views.policy.base import EntryViewSet, entry_viewset
from apps.configuration import identity_status
from apps.identities import credentials
from apps.jobspec.base import Model

_PROFILE_AND_REGION = [OpenApiParameter("profile", str), OpenApiParameter("region", str)]
_KEY = OpenApiParameter("key", str, OpenApiParameter.PATH)


class SecretValue(Model):
    value: str
    """It can be replaced, but never read back."""


@entry_viewset("identities")
class IdentityViewSet(EntryViewSet):
    """Authorised accounts."""

    filterset_class = ClassFilters

    @extend_schema(responses=IdentityStatusSerializer)
    @action(detail=True)
    def status(self, request: Request, name: str) -> Response:
        """Its sessions, the keys of its secrets, and the jobs that hold it and wait for it."""
        return Response(IdentityStatusSerializer(identity_status.get_status(self.get_object())).data)

    @extend_schema(
        request={"application/json": OpenApiTypes.ANY, "text/plain": OpenApiTypes.STR},
        responses=ImportedSerializer,
        parameters=_PROFILE_AND_REGION,
    )
    @action(detail=True, methods=["put"])
    def session(self, request: Request, name: str) -> Response:
        """Import Playwright's storage state, a cookie extension's JSON or a cookies.txt.

        By default it is for the class's profile and first region.
        """
        scope = parse_query(request, "profile", "region")
        imported = credentials.import_session(get_user(request), self.get_object(), request.body, **scope)
        return Response(ImportedSerializer(imported).data)

    @extend_schema(responses={204: None}, parameters=_PROFILE_AND_REGION)
    @session.mapping.delete
    def forget(self, request: Request, name: str) -> Response:
        """Forget its sessions: all, or those of a profile or a region."""
        credentials.forget_sessions(get_user(request), self.get_object(), **parse_query(request, "profile", "region"))
        return Response(status=204)

    @post_action(url_path="allow-login", request=None, responses={204: None})
    def allow_login(self, request: Request, name: str) -> Response:
        """After a failed login, let the next job try one. Setting a secret or importing a session does so too."""
        require_empty_request(request)
        credentials.allow_login(get_user(request), self.get_object())
        return Response(status=204)

    @extend_schema(request=SecretValue, responses={204: None}, parameters=[_KEY])
    @action(detail=True, methods=["put"], url_path="secrets/(?P<key>[^/]+)")
    def secret(self, request: Request, name: str, key: str) -> Response:
        """Set a secret."""
        credentials.set_secret(get_user(request), self.get_object(), key, parse_body(SecretValue, request).value)
        return Response(status=204)

    @extend_schema(responses={204: None}, parameters=[_KEY])
    @secret.mapping.delete
    def delete_secret(self, request: Request, name: str, key: str) -> Response:
        """Delete a secret."""
        credentials.delete_secret(get_user(request), self.get_object(), key)
        return Response(status=204)

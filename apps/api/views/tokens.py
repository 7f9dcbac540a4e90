"""Endpoints that list, issue and revoke API tokens."""

from typing import Annotated

import django_filters as filters
from django.contrib.auth.models import User
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from pydantic import Field
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.filters import strict_boolean_filter
from apps.api.parsers import parse_body
from apps.api.views.base import get_user
from apps.core.auth import accounts, tokens
from apps.core.db.name_lookup import get_by_name
from apps.core.models import Token
from apps.core.rendering.formats import format_utc
from apps.jobspec.base import Model


class TokenRequest(Model):
    user: str | None = None
    """By default, the caller."""
    label: Annotated[str, Field(max_length=100, pattern=r"^[^\x00-\x1f]*$")] = ""
    expires_days: Annotated[float, Field(gt=0, le=tokens.MAX_DAYS)] | None = None
    """By default, a person's token lasts 30 days and a service account's is permanent."""
    permanent: bool = False
    """It lasts until it is revoked. Only a permanent token can ask for this."""


class TokenFilters(filters.FilterSet):
    user = filters.CharFilter("user__username")
    permanent = strict_boolean_filter("expires_at", "isnull", "It never expires", "It expires")


class TokenSerializer(serializers.ModelSerializer):
    user = serializers.CharField(source="user.username")

    class Meta:
        model = Token
        fields = ["id", "user", "label", "prefix", "created_at", "expires_at", "revoked_at"]


class NewTokenSerializer(TokenSerializer):
    token = serializers.CharField(help_text="Shown only in this answer.")
    warning = serializers.CharField(
        allow_null=True, help_text="Set if a service account's token expires although no lifetime was given."
    )

    class Meta(TokenSerializer.Meta):
        fields = [*TokenSerializer.Meta.fields, "token", "warning"]


class TokenViewSet(viewsets.ReadOnlyModelViewSet):
    """The caller's tokens. An admin sees everyone's."""

    queryset = Token.objects.none()
    serializer_class = TokenSerializer
    filterset_class = TokenFilters

    def get_queryset(self) -> QuerySet[Token]:
        return tokens.visible_to(get_user(self.request))

    @extend_schema(request=TokenRequest, responses={201: NewTokenSerializer})
    def create(self, request: Request) -> Response:
        """Make a token. It expires no later than the token that asks for it."""
        caller, body = get_user(request), parse_body(TokenRequest, request)
        user = get_by_name(User.objects.all(), body.user, "user") if body.user else caller
        assert isinstance(request.auth, Token)
        not_after = request.auth.expires_at
        token, secret = tokens.issue(
            caller, user, days=body.expires_days, permanent=body.permanent, label=body.label, not_after=not_after
        )
        warning = None
        if token.expires_at and body.expires_days is None and accounts.is_service_account(user):
            warning = (
                f"This token expires on {format_utc(token.expires_at)}, together with the token that asked for it. "
                f"The console or `loadline token {user}` makes a permanent one."
            )
        return Response({**TokenSerializer(token).data, "token": secret, "warning": warning}, status=201)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def revoke(self, request: Request, pk: str) -> Response:
        """Revoke a token, for good."""
        token = self.get_object()
        tokens.revoke(get_user(request), token)
        return Response(TokenSerializer(token).data)

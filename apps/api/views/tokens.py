from typing import Annotated

from django.contrib.auth.models import User
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from pydantic import Field
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.authentication import actor
from apps.api.parsers import body_as
from apps.browser.spec import Model
from apps.core import tokens
from apps.core.lookup import named
from apps.core.models import Token


class TokenRequest(Model):
    user: str | None = None
    """By default, the caller."""
    label: Annotated[str, Field(max_length=100, pattern=r"^[^\x00-\x1f]*$")] = ""
    expires_days: Annotated[float, Field(gt=0, le=tokens.MAX_DAYS)] | None = None
    """By default it lasts until it is revoked."""


class TokenSerializer(serializers.ModelSerializer):
    user = serializers.CharField(source="user.username")

    class Meta:
        model = Token
        fields = ["id", "user", "label", "prefix", "created_at", "expires_at", "revoked_at"]


class NewTokenSerializer(TokenSerializer):
    token = serializers.CharField(help_text="Shown only in this answer.")

    class Meta(TokenSerializer.Meta):
        fields = [*TokenSerializer.Meta.fields, "token"]


class TokenViewSet(viewsets.ReadOnlyModelViewSet):
    """The caller's tokens. An admin sees everyone's."""

    queryset = Token.objects.none()
    serializer_class = TokenSerializer

    def get_queryset(self) -> QuerySet[Token]:
        return tokens.visible_to(actor(self.request))

    @extend_schema(request=TokenRequest, responses={201: NewTokenSerializer})
    def create(self, request: Request) -> Response:
        """Make a token. It expires no later than the token that asks for it."""
        asked = body_as(TokenRequest, request)
        user = named(User.objects.all(), asked.user, "user", field="username") if asked.user else actor(request)
        assert isinstance(request.auth, Token)
        token, secret = tokens.issue(
            actor(request), user, days=asked.expires_days, label=asked.label, not_after=request.auth.expires_at
        )
        return Response({**TokenSerializer(token).data, "token": secret}, status=201)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def revoke(self, request: Request, pk: str) -> Response:
        """Revoke a token, for good."""
        token = self.get_object()
        tokens.revoke(actor(request), token)
        return Response(TokenSerializer(token).data)

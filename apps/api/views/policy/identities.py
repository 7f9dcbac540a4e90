"""Endpoints for identities, with their sessions, secrets and client certificates."""

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import Field
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.filters import ClassFilters
from apps.api.parsers import parse_body, parse_query, require_empty_request
from apps.api.serializers import related_name_field
from apps.api.views.base import get_user, post_action
from apps.api.views.policy.base import EntryViewSet
from apps.configuration import identity_status
from apps.identities import credentials
from apps.identities.models import Secret, StoredSession
from apps.jobspec.base import Model

_PROFILE_AND_REGION = [OpenApiParameter("profile", str), OpenApiParameter("region", str)]
_KEY = OpenApiParameter("key", str, OpenApiParameter.PATH)


class SessionSerializer(serializers.ModelSerializer):
    profile = related_name_field("profile")
    region = related_name_field("region")

    class Meta:
        model = StoredSession
        fields = ["profile", "region", "state", "saved_at"]


class SecretSerializer(serializers.ModelSerializer):
    class Meta:
        model = Secret
        fields = ["key", "set_at"]


class CertificateSerializer(serializers.Serializer):
    origins = serializers.ListField(child=serializers.CharField(), help_text="The origins that it is offered to.")
    subject = serializers.CharField()
    issuer = serializers.CharField()
    fingerprint = serializers.CharField(help_text="The certificate's SHA-256 digest, in hexadecimal.")
    expires_at = serializers.DateTimeField()
    set_at = serializers.DateTimeField()


class HolderSerializer(serializers.Serializer):
    job = serializers.UUIDField(source="job_id")
    host = related_name_field("group.host")
    since = serializers.DateTimeField(source="attempt.started_at")


class TimesSerializer(serializers.Serializer):
    median_ms = serializers.FloatField()
    max_ms = serializers.FloatField()


class IdentityStatusSerializer(serializers.Serializer):
    sessions = SessionSerializer(many=True)
    secrets = SecretSerializer(many=True)
    certificates = CertificateSerializer(many=True)
    needs_login = serializers.BooleanField(help_text="A login has failed, and its jobs fail as `login_required`.")
    overruns = serializers.IntegerField(help_text="Jobs stopped or fenced while they held it.")
    holder = HolderSerializer(allow_null=True)
    waiting_jobs = serializers.IntegerField()
    recent_attempts = serializers.IntegerField(help_text="How many `wait` and `hold` are taken over.")
    wait = TimesSerializer(allow_null=True)
    hold = TimesSerializer(allow_null=True)


class DroppedSerializer(serializers.Serializer):
    name = serializers.CharField()
    reason = serializers.CharField()


class ImportedSerializer(serializers.Serializer):
    profile = serializers.CharField()
    region = serializers.CharField()
    cookies = serializers.IntegerField()
    origins = serializers.IntegerField(help_text="Those with storage.")
    dropped = DroppedSerializer(many=True, help_text="What a browser would not keep.")


class SecretValue(Model):
    value: str
    """It can be replaced, but never read back."""


class CertificateUpload(Model):
    origins: list[str]
    """The https origins to offer it to. It replaces any certificate that they have."""
    certificate: str = Field(repr=False)
    """PEM text, or a PKCS #12 file in base64."""
    key: str | None = Field(None, repr=False)
    """The private key as PEM text, if `certificate` does not include it. It can never be read back."""
    passphrase: str | None = Field(None, repr=False)
    """The passphrase of the PKCS #12 file or of an encrypted key. It is not stored."""


class IdentityViewSet(EntryViewSet, key="identities"):
    """Authorised accounts."""

    filterset_class = ClassFilters

    @extend_schema(responses=IdentityStatusSerializer)
    @action(detail=True)
    def status(self, request: Request, name: str) -> Response:
        """Its sessions, the keys of its secrets, its client certificates, and the jobs that hold it and wait for it."""
        return Response(IdentityStatusSerializer(identity_status.get_status(self.get_object())).data)

    @extend_schema(
        request={"application/json": OpenApiTypes.ANY, "text/plain": str},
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
        """After a failed login, let the next job try one. So does setting a secret, a certificate or a session."""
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

    @extend_schema(request=CertificateUpload, responses=CertificateSerializer)
    @action(detail=True, methods=["put"])
    def certificate(self, request: Request, name: str) -> Response:
        """Set the client certificate for some origins."""
        parse_query(request)
        user, identity, body = get_user(request), self.get_object(), parse_body(CertificateUpload, request)
        certificate, key = body.certificate.encode(errors="replace"), (body.key or "").encode(errors="replace")
        stored = credentials.set_certificate(
            user, identity, body.origins, certificate, key or None, body.passphrase or ""
        )
        return Response(CertificateSerializer(stored).data)

    @extend_schema(responses={204: None}, parameters=[OpenApiParameter("origin", str, many=True)])
    @certificate.mapping.delete
    def delete_certificate(self, request: Request, name: str) -> Response:
        """Delete its client certificates: all, or those of the origins named."""
        parse_query(request, "origin")
        credentials.delete_certificates(get_user(request), self.get_object(), request.query_params.getlist("origin"))
        return Response(status=204)

"""Endpoints for subscriptions, deliveries and webhook signing secrets."""

from typing import Literal

import django_filters as filters
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, views, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.parsers import parse_body, parse_query, require_empty_request
from apps.api.views.base import ID_REGEX, get_user, post_action
from apps.api.views.policy.base import EntryViewSet
from apps.core.db.name_lookup import get_by_name
from apps.incidents import schemas as incident_schemas
from apps.jobspec.base import Model
from apps.notifications import deliveries, subscription_health
from apps.notifications.models import Delivery, DeliveryState, Reason, Subscription
from apps.notifications.sending import signing


class DeliverySerializer(serializers.ModelSerializer):
    message_id = serializers.CharField(help_text="Its `webhook-id`, the same in every repeat.")
    subscription = serializers.CharField(source="receiver.subscription.name", allow_null=True)
    job = serializers.UUIDField(source="job_id", allow_null=True, help_text="Set if it goes to the job's own webhook.")
    origin = serializers.SerializerMethodField(help_text="Of that webhook, for those who may see the job's content.")
    error = serializers.SerializerMethodField(help_text="What went wrong the last time.")

    class Meta:
        model = Delivery
        fields = [
            *("id", "message_id", "subscription", "job", "origin", "kind", "subject", "payload", "lane"),
            *("state", "reason", "attempts", "error", "queued_at", "due_at", "ended_at"),
        ]

    def get_origin(self, delivery: Delivery) -> str | None:
        return deliveries.get_visible_destination(get_user(self.context["request"]), delivery)

    def get_error(self, delivery: Delivery) -> str:
        return deliveries.get_visible_error(get_user(self.context["request"]), delivery)


class SigningSecretSerializer(serializers.Serializer):
    secret = serializers.CharField(help_text="Begins with `whsec_`.")
    previous_expires_at = serializers.DateTimeField(allow_null=True, help_text="Until then, a previous one also signs.")


class SubscriptionStatus(incident_schemas.OnCallSchema):
    failing: bool
    """Its deliveries are lost or stuck."""
    failure: incident_schemas.SubscriptionFailure | None
    set_aside: bool
    """It keeps failing, and gets one probe now and then."""
    failures: int
    """In a row."""
    deliveries: dict[str, int]
    """By state."""


class ResentSerializer(serializers.Serializer):
    resent = serializers.IntegerField()
    left = serializers.IntegerField(help_text="The backlog had no room for them, or their subscription is disabled.")


class ResendRequest(Model):
    subscription: str | None = None
    """Only those of this subscription."""
    reason: Literal[*Reason.values] | None = None  # type: ignore[valid-type]
    """Only those that were given up for this reason."""


class ReplaceSecretRequest(Model):
    revoke_previous: bool = False
    """Stop signing with the previous secrets now, as after a leak."""


def _parse_secret_options(request: Request) -> dict[str, bool]:
    if request.method != "POST":
        require_empty_request(request)
        return {}
    parse_query(request)
    return {"replace": True, "revoke_previous": parse_body(ReplaceSecretRequest, request).revoke_previous}


def _secret_response(secret: signing.SigningSecret) -> Response:
    return Response(SigningSecretSerializer(secret).data, headers={"Cache-Control": "no-store"})


class SubscriptionViewSet(EntryViewSet, key="subscriptions"):
    """Who is told of which events."""

    @extend_schema(responses=SubscriptionStatus)
    @action(detail=True)
    def status(self, request: Request, name: str) -> Response:
        """Whether its receiver answers, and how its deliveries stand."""
        subscription = self.get_object()
        receiver, failure = subscription.receiver, subscription_health.find_failure(subscription)
        document = SubscriptionStatus(
            failing=failure is not None,
            failure=failure,
            set_aside=deliveries.is_set_aside(receiver),
            failures=receiver.failures,
            deliveries=deliveries.count_by_state(receiver),
        )
        return Response(document.as_dict())

    @post_action(request=None, responses={202: DeliverySerializer})
    def test(self, request: Request, name: str) -> Response:
        """Send it a test. The delivery shows how that went."""
        require_empty_request(request)
        queued = deliveries.get_deliveries().get(pk=deliveries.send_test(get_user(request), self.get_object()).pk)
        return Response(DeliverySerializer(queued, context={"request": request}).data, status=202)

    @extend_schema(request=ReplaceSecretRequest, responses=SigningSecretSerializer)
    @action(detail=True, methods=["get", "post"])
    def secret(self, request: Request, name: str) -> Response:
        """Read the secret that signs its webhook. POST replaces it, and the previous one also signs for 24 hours."""
        subscription, options = self.get_object(), _parse_secret_options(request)
        return _secret_response(signing.get_subscription_secret(get_user(request), subscription, **options))

    @extend_schema(request=None, responses={204: None})
    @action(detail=True, methods=["delete"], url_path="secret/previous")
    def previous_secret(self, request: Request, name: str) -> Response:
        """Stop signing with its previous secrets now."""
        require_empty_request(request)
        signing.get_subscription_secret(get_user(request), self.get_object(), revoke_previous=True)
        return Response(status=204)


@extend_schema(request=ReplaceSecretRequest, responses=SigningSecretSerializer)
class WebhookSecretView(views.APIView):
    def get(self, request: Request) -> Response:
        """Read the secret that signs the webhooks of the caller's jobs."""
        require_empty_request(request)
        return _secret_response(signing.get_own_secret(get_user(request)))

    def post(self, request: Request) -> Response:
        """Replace the secret that signs the webhooks of the caller's jobs. The previous one also signs for 24 hours."""
        return _secret_response(signing.get_own_secret(get_user(request), **_parse_secret_options(request)))


class PreviousWebhookSecretView(views.APIView):
    @extend_schema(request=None, responses={204: None})
    def delete(self, request: Request) -> Response:
        """Stop signing the webhooks of the caller's jobs with previous secrets now."""
        require_empty_request(request)
        signing.get_own_secret(get_user(request), revoke_previous=True)
        return Response(status=204)


class DeliveryFilters(filters.FilterSet):
    subscription = filters.CharFilter("receiver__subscription__name")
    job = filters.UUIDFilter("job", help_text="To this job's own webhook.")
    submitter = filters.CharFilter("job__submitter__username", help_text="To the webhooks of this user's jobs.")
    state = filters.ChoiceFilter(choices=DeliveryState.choices)
    reason = filters.ChoiceFilter(choices=Reason.choices)
    kind = filters.CharFilter(lookup_expr="startswith", help_text="A kind of event, or its beginning.")
    subject = filters.CharFilter()


class DeliveryViewSet(viewsets.ReadOnlyModelViewSet):
    """What was sent, or is to be, the newest first."""

    queryset = deliveries.get_deliveries()
    serializer_class = DeliverySerializer
    filterset_class = DeliveryFilters
    lookup_value_regex = ID_REGEX

    @post_action(request=None, responses={202: DeliverySerializer})
    def resend(self, request: Request, pk: str) -> Response:
        """Send a delivery that was given up again, with the same id."""
        require_empty_request(request)
        deliveries.resend(get_user(request), self.get_object().pk)
        return Response(self.get_serializer(self.get_object()).data, status=202)

    @post_action(
        detail=False,
        url_path="resend",
        request=ResendRequest,
        responses=ResentSerializer,
        operation_id="deliveries_resend_all",
    )
    def resend_all(self, request: Request) -> Response:
        """Send again all that were given up, as far as the caller may and the backlog has room."""
        parse_query(request)
        body = parse_body(ResendRequest, request)
        name = body.subscription
        subscription = None if name is None else get_by_name(Subscription.objects.all(), name, "subscription")
        resent, left = deliveries.resend_all(get_user(request), subscription, body.reason)
        return Response({"resent": resent, "left": left})

"""Decide whether a subscription is failing, and notify the other subscriptions when one starts to.

The failure is stored on the receiver's row, so it outlasts the deliveries that retention removes. Only a later
successful delivery clears it. Callers of the functions that write hold `backlog.lock`.
"""

from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import F, QuerySet
from django.db.models.functions import Coalesce, Now

from apps.core.encryption import CannotDecrypt
from apps.core.events import event_log
from apps.core.models import Event
from apps.egress import route_rules
from apps.fleet import encryption_keys
from apps.incidents.status import FailingSubscription
from apps.notifications import access_expiry, event_types
from apps.notifications.models import Channel, DeliveryState, FailureReason, Receiver, Subscription
from apps.notifications.sending import retries, smtp

MAX_ANNOUNCEMENTS_PER_HOUR = 3
"""For one subscription, whose receiver may accept and refuse messages in turn."""
_TEST = "run `loadline notifications test {name}`"
_RESEND = "`loadline notifications resend --subscription {name}` sends what was given up."
_ADVICE = {
    FailureReason.DENIED: f"Allow the destination on its route, and {_TEST}. Then {_RESEND}",
    FailureReason.CANNOT_DECRYPT: "Restore the encryption key, or enter the URL or the route's proxy again.",
    FailureReason.NO_MAIL_SERVER: f"Set LOADLINE_EMAIL_URL on web and on every host, and {_TEST}.",
    FailureReason.ACCESS_EXPIRED: f"Have that person sign in, or change the address. Then {_RESEND}",
    FailureReason.RESTORED: "Enable it, or delete it if this copy of the system should send nothing.",
}
_DEFAULT_ADVICE = f"Fix the receiver or its address, and {_TEST}. Then {_RESEND}"


def find_failure(subscription: Subscription) -> FailingSubscription | None:
    """Return why the subscription's deliveries are lost or stuck, or None if it is not failing."""
    receiver = subscription.receiver

    def failure(reason: FailureReason, error: str = "", since: datetime | None = None) -> FailingSubscription:
        summary = f"{reason.label}. {error}".strip()
        advice = _ADVICE.get(reason, _DEFAULT_ADVICE).format(name=subscription.name)
        return FailingSubscription(subscription.pk, subscription.name, reason.value, summary, advice, since)

    if not subscription.enabled:
        return failure(FailureReason.RESTORED) if subscription.disabled_by_restore else None
    if fault := _find_configuration_fault(subscription):
        return failure(*fault, since=receiver.failing_since)
    if receiver.failing_since:
        return failure(FailureReason(receiver.failure_reason), receiver.last_error, receiver.failing_since)
    return None


def _find_configuration_fault(subscription: Subscription) -> tuple[FailureReason, str] | None:
    """Return a fault that is known without sending anything."""
    if subscription.channel == Channel.EMAIL:
        if access_expiry.is_for_expired_person(subscription):
            return FailureReason.ACCESS_EXPIRED, ""
        # A command may run in a shell that lacks the variable, while the machine that sends mail has it.
        receiver = subscription.receiver
        was_attempted = receiver.is_answering or receiver.last_error not in ("", smtp.NO_SERVER)
        is_missing = settings.MAIL_SERVER is None and not was_attempted
        return (FailureReason.NO_MAIL_SERVER, "LOADLINE_EMAIL_URL is not set.") if is_missing else None
    try:
        subscription.secret()
        refusal = route_rules.get_denial_reason(subscription.route.rules(), subscription.url())
    except CannotDecrypt as error:
        # `status` also runs on a machine without the fleet's keys, which can decrypt no subscription.
        return (FailureReason.CANNOT_DECRYPT, str(error)) if encryption_keys.has_secret_key() else None
    return (FailureReason.DENIED, refusal) if refusal else None


def _get_subscriptions() -> QuerySet[Subscription]:
    return Subscription.objects.select_related("route", "receiver").order_by("name")


def find_failing_subscriptions() -> list[FailingSubscription]:
    """Return every failing subscription. A job's own webhook is its submitter's concern, and is never among them."""
    return [failure for subscription in _get_subscriptions() if (failure := find_failure(subscription))]


def record_failure(receiver_id: int, reason: FailureReason, error: str = "") -> None:
    """Mark the receiver as failing. Without an error, the last one is kept."""
    since, last_error = Coalesce("failing_since", Now()), error or F("last_error")
    Receiver.objects.filter(pk=receiver_id).update(failing_since=since, failure_reason=reason, last_error=last_error)
    announce_changes(receiver_id)


def record_success(receiver_id: int) -> None:
    """Clear the receiver's failure after a successful delivery."""
    Receiver.objects.filter(pk=receiver_id).update(failing_since=None, failure_reason="", last_error="")
    announce_changes(receiver_id)


def announce_changes(receiver_id: int | None = None) -> None:
    """Log an event for the receiver's subscription, or for each one, that has started failing or has recovered."""
    subscriptions = _get_subscriptions().filter(enabled=True)
    for subscription in subscriptions if receiver_id is None else subscriptions.filter(receiver=receiver_id):
        receiver, failure = subscription.receiver, find_failure(subscription)
        if failure and not receiver.failure_announced and not _is_rate_limited(subscription):
            # Without the error, which may name the receiver's host.
            data: dict[str, Any] = {"reason": failure.reason, "summary": f"{FailureReason(failure.reason).label}."}
            event_log.record(event_types.FAILING, subscription.name, **data, classes=subscription.class_names)
        elif not failure and receiver.failure_announced and not _has_stuck_delivery(receiver):
            event_log.record(event_types.RECOVERED, subscription.name, classes=subscription.class_names)
        else:
            continue
        Receiver.objects.filter(pk=receiver.pk).update(failure_announced=failure is not None)


def _is_rate_limited(subscription: Subscription) -> bool:
    announced = Event.objects.filter(kind=event_types.FAILING, subject=subscription.name)
    return announced.filter(at__gt=Now() - timedelta(hours=1)).count() >= MAX_ANNOUNCEMENTS_PER_HOUR


def _has_stuck_delivery(receiver: Receiver) -> bool:
    """Return true while a delivery waits whose next failure would be announced all over again."""
    return receiver.deliveries.filter(state=DeliveryState.WAITING, attempts__gte=retries.FAILING_AFTER).exists()


def should_receive(subscription: Subscription, kind: str, subject: str) -> bool:
    """Return whether the subscription gets this event, apart from its choice of classes."""
    if kind != event_types.FAILING:
        return event_types.is_wanted(subscription.events, kind)
    is_refusing = subscription.receiver.failure_reason == FailureReason.REFUSED
    return subscription.name != subject and not is_refusing

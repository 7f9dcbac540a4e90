"""List, count, test and resend deliveries, for the API, the console and commands."""

from datetime import timedelta
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Count, F, Q, QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from apps.core.errors import Conflict, NotFound
from apps.core.models import Event
from apps.jobs import permissions as job_access
from apps.notifications import event_types, subscription_health
from apps.notifications.models import Delivery, DeliveryState, Reason, Receiver, Subscription
from apps.notifications.queue import backlog, dispatch, lanes
from apps.notifications.sending import retries
from apps.policies import audit, permissions
from apps.policies.models import WorkloadClass


def get_deliveries() -> QuerySet[Delivery]:
    """Return deliveries with the related rows that `get_visible_destination` and `get_visible_error` read."""
    joined = Delivery.objects.select_related("receiver__subscription", "job__workload_class")
    return joined.defer("job__result", "job__warnings", "job__error", "job__workload_class__representative")


def get_visible_destination(user: User, delivery: Delivery) -> str | None:
    """Return the origin of a job's own webhook, if the user may see that job's content."""
    is_visible = delivery.job and job_access.can_see_content(user, delivery.job)
    return delivery.receiver.origin.partition(" ")[0] if is_visible else None


def get_visible_error(user: User, delivery: Delivery) -> str:
    """Return the delivery's error if the user may see it. It can name the host of a job's own webhook."""
    is_hidden = delivery.error and delivery.job and not job_access.can_see_content(user, delivery.job)
    return job_access.CONTENT_HIDDEN_MESSAGE if is_hidden else delivery.error


def is_set_aside(receiver: Receiver) -> bool:
    return receiver.failures >= retries.SET_ASIDE_AFTER


def count_by_state(receiver: Receiver) -> dict[str, int]:
    counted = receiver.deliveries.values_list("state").annotate(count=Count("*"))
    return dict.fromkeys(DeliveryState.values, 0) | dict(counted)


def count_recently_given_up() -> dict[int, int]:
    """Return how many deliveries to jobs' own webhooks were given up in the last day, by the submitter's id."""
    given_up = Delivery.objects.filter(state=DeliveryState.GIVEN_UP, ended_at__gt=Now() - timedelta(days=1))
    return dict(given_up.exclude(job=None).values_list("job__submitter").annotate(count=Count("*")))


def are_all_alerts_subscribed() -> bool:
    """Return true if every class's alerts go to a subscription that is not failing."""
    enabled = dispatch.get_subscriptions().filter(enabled=True)
    subscribed = [row for row in enabled if event_types.matches(row.events, "alert.raised")]
    working = [row for row in subscribed if not subscription_health.find_failure(row)]
    if any(not subscription.class_names for subscription in working):
        return True
    covered = [name for subscription in working for name in subscription.class_names]
    return bool(working) and not WorkloadClass.objects.exclude(name__in=covered).exists()


def sync_with_subscription(subscription: Subscription, *, address_changed: bool) -> None:
    """Update a subscription's receiver and waiting deliveries after the subscription is saved."""
    backlog.lock()
    receiver, _ = Receiver.objects.get_or_create(subscription=subscription)
    waiting = backlog.get_waiting().filter(receiver=receiver)
    if not subscription.enabled:
        backlog.give_up(waiting, Reason.DISABLED)
    if address_changed:
        Receiver.objects.filter(pk=receiver.pk).update(is_answering=False, failures=0, aside_until=Now())
        waiting.filter(due_at__gt=Now()).update(due_at=Now())


@transaction.atomic
def send_test(actor: User, subscription: Subscription) -> Delivery:
    """Queue a test delivery. It uses the lanes like any other, but is not delayed if the receiver is set aside."""
    permissions.require(permissions.can_operate(actor), "Only an operator or an admin tests a subscription.")
    backlog.lock()
    if (receiver := Receiver.objects.filter(subscription=subscription).first()) is None:
        raise NotFound(f"The subscription {subscription} has been deleted.")
    Receiver.objects.filter(pk=receiver.pk).update(aside_until=Now())
    audit.log("subscription.tested", subscription.name, actor)
    event = Event(kind=event_types.TEST, subject=subscription.name, actor=actor.username, at=timezone.now())
    dispatch.enqueue([delivery := dispatch.build_delivery(receiver, event, {})])
    return delivery


def _get_resendable(actor: User) -> QuerySet[Delivery]:
    permissions.require_role(actor)
    if permissions.can_operate(actor):
        return Delivery.objects.all()
    return Delivery.objects.filter(Q(job__submitter=actor) | Q(job__workload_class__owner=actor))


def can_resend(user: User, delivery: Delivery) -> bool:
    return _get_resendable(user).filter(pk=delivery.pk).exists()


@transaction.atomic
def resend(actor: User, *delivery_ids: int) -> int:
    """Resend all of the deliveries, or raise and resend none."""
    backlog.lock()
    for delivery_id in delivery_ids:
        _resend(actor, delivery_id)
    return len(delivery_ids)


def _resend(actor: User, delivery_id: int) -> None:
    if (delivery := Delivery.objects.select_related("receiver__subscription").filter(pk=delivery_id).first()) is None:
        raise NotFound(f"There is no delivery {delivery_id}.")
    one = _get_resendable(actor).filter(pk=delivery_id)
    message = "Only an operator or an admin sends this again; for a job's own webhook, also its submitter or owner."
    permissions.require(can_resend(actor, delivery), message)
    if delivery.state != DeliveryState.GIVEN_UP:
        raise Conflict(f"Only a delivery that was given up is sent again, and {delivery_id} is {delivery.state}.")
    if (subscription := delivery.receiver.subscription) and not subscription.enabled:
        raise Conflict(f"The subscription {subscription} is disabled. Enable it first.")
    if not _requeue(actor, one):
        raise Conflict("The backlog is full. Send it again once that is shorter.")


@transaction.atomic
def resend_all(actor: User, subscription: Subscription | None = None, reason: str | None = None) -> tuple[int, int]:
    """Resend given-up deliveries. Return how many were queued, and how many were not (backlog full, or disabled)."""
    backlog.lock()
    chosen = _get_resendable(actor).filter(state=DeliveryState.GIVEN_UP)
    if subscription:
        message = "Only an operator or an admin sends a subscription's deliveries."
        permissions.require(permissions.can_operate(actor), message)
        chosen = chosen.filter(receiver__subscription=subscription)
    if reason:
        chosen = chosen.filter(reason=reason)
    return _requeue(actor, chosen.exclude(receiver__subscription__enabled=False)), chosen.count()


def _requeue(actor: User, given_up: QuerySet[Delivery]) -> int:
    """Queue as many of the deliveries as the backlog has room for, so that they displace no others."""
    fresh: dict[str, Any] = {"state": DeliveryState.WAITING, "reason": "", "attempts": 0, "ended_at": None, "error": ""}
    fresh |= {"queued_at": Now(), "due_at": Now(), "lane": F("lane") % dispatch.get_lane_count()}
    total = 0
    for is_urgent, bounds in backlog.LIMITS.items():
        sizes, tier = backlog.count_by_receiver(is_urgent), given_up.filter(is_urgent=is_urgent)
        room = bounds.overall - sum(sizes.values())
        for receiver in Receiver.objects.filter(pk__in=tier.values("receiver")).select_related("subscription"):
            maximum = max(0, min(room, bounds.per_receiver - sizes.get(receiver.pk, 0)))
            oldest = tier.filter(receiver=receiver).order_by("pk").values("pk")[:maximum]
            if count := Delivery.objects.filter(pk__in=oldest).update(**fresh):
                Receiver.objects.filter(pk=receiver.pk).update(aside_until=Now())
                audit.log("delivery.resent", str(receiver), actor, deliveries=count)
                room, total = room - count, total + count
    if total:
        lanes.wake_or_start()
    return total

"""Claim a lane's next delivery under a lease, and record the outcome of sending it.

A send holds a lease, not a lock. A lock would be released when a worker dies while the receiver is still handling the
request, and a frozen worker would hold it forever.
"""

import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models.functions import Greatest, Now

from apps.core.db import raw_sql
from apps.core.events import event_log
from apps.notifications import event_types, sql, subscription_health
from apps.notifications.models import Delivery, FailureReason, Lane, Reason, Receiver, Term
from apps.notifications.queue import backlog
from apps.notifications.sending import retries
from apps.notifications.sending.retries import SendOutcome, SendResult

CHANNEL = "loadline_lanes"
LEASE = timedelta(seconds=retries.SEND_TIMEOUT_S + 2)
SLOW_RESPONSE = timedelta(seconds=2)
"""While a receiver has kept one lane waiting this long, no other lane sends to it."""


class TermEnded(Exception):
    """The lane now belongs to another term, or to none."""


@dataclass(frozen=True)
class LeasedDelivery:
    lane: int
    token: int
    delivery: Delivery
    started_at: float

    @property
    def deadline(self) -> float:
        """The monotonic time after which nothing may be sent. It is before the lease expires."""
        return self.started_at + retries.SEND_TIMEOUT_S


def wake_or_start() -> None:
    """Wake the lanes if they are running, or else wake a host to start them."""
    if Term.objects.filter(lapses_at__gt=Now()).exists():
        event_log.notify(CHANNEL)
    else:
        event_log.notify_hosts("periodic_task.due", "supervise_notification_lanes")


def _claim(lane: int, term: int, *, may_probe: bool) -> tuple[float, int, int | None, bool]:
    values: dict[str, Any] = {"lane": lane, "term": term, "may_probe": may_probe, "lease": LEASE, "slow": SLOW_RESPONSE}
    started_at = time.monotonic()
    if not (rows := raw_sql.fetch_all(sql.CLAIM_DELIVERY, values)):
        raise TermEnded
    [(token, delivery_id, is_any_due)] = rows
    return started_at, token, delivery_id, is_any_due


def claim_next(lane: int, term: int) -> LeasedDelivery | None:
    started_at, token, delivery_id, is_any_due = _claim(lane, term, may_probe=False)
    if is_any_due and delivery_id is None:
        with transaction.atomic():
            backlog.lock()  # otherwise every lane could probe the same receiver at once
            started_at, token, delivery_id, _ = _claim(lane, term, may_probe=True)
    if delivery_id is None:
        return None
    # The delivery is missing only if its subscription was just deleted. The lease then expires.
    delivery = Delivery.objects.select_related("receiver__subscription__route").filter(pk=delivery_id).first()
    return LeasedDelivery(lane, token, delivery, started_at) if delivery else None


def record_outcome(send: LeasedDelivery, outcome: SendOutcome) -> None:
    """Record the outcome and release the lane's lease. Nothing is written if the lane has begun another send."""
    receiver = send.delivery.receiver
    was_answering, was_failing = receiver.is_answering, receiver.failing_since or receiver.failure_announced
    if outcome.result == SendResult.DELIVERED and was_answering and not was_failing:
        _mark_delivered(send)  # the usual case changes no receiver, and needs no lock
    else:
        _record_under_lock(send, outcome)
    if not was_answering or time.monotonic() - send.started_at > SLOW_RESPONSE.total_seconds():
        event_log.notify(CHANNEL)  # other lanes may have been skipping this receiver


def _mark_delivered(send: LeasedDelivery) -> None:
    raw_sql.execute(sql.MARK_DELIVERED, [send.lane, send.token, send.delivery.pk])


@transaction.atomic
def _record_under_lock(send: LeasedDelivery, outcome: SendOutcome) -> None:
    backlog.lock()
    if not Lane.objects.filter(number=send.lane, sends=send.token).update(leased_until=Now()):
        return
    delivery = send.delivery
    stored = Delivery.objects.filter(pk=delivery.pk)
    if outcome.result == SendResult.DELIVERED:
        _mark_delivered(send)
        subscription_health.record_success(delivery.receiver_id)
    else:
        wait = timedelta(seconds=retries.compute_backoff_s(outcome, delivery.attempts))
        stored.update(error=outcome.error, due_at=Now() + wait)
        is_failing = delivery.attempts >= retries.FAILING_AFTER or wait > backlog.MAX_DELAY
        is_hopeless = outcome.result == SendResult.REJECTED and delivery.attempts >= retries.MAX_REJECTIONS
        if outcome.result == SendResult.DENIED:
            backlog.give_up(stored, Reason.DENIED, outcome.error)
        elif outcome.result == SendResult.REFUSED or is_hopeless:
            backlog.give_up(stored, Reason.REFUSED, outcome.error)
        elif is_failing or delivery.kind == event_types.TEST:
            subscription_health.record_failure(delivery.receiver_id, FailureReason.RETRYING, outcome.error)

    receiver = Receiver.objects.filter(pk=delivery.receiver_id).first()
    if receiver is None or outcome.result == SendResult.DENIED:
        return
    if outcome.is_receiver_failure:
        _record_receiver_failure(receiver, outcome, is_first_attempt=delivery.attempts == 1)
    elif not receiver.is_answering:
        _record_receiver_response(receiver)


def _record_receiver_failure(receiver: Receiver, outcome: SendOutcome, *, is_first_attempt: bool) -> None:
    """Count a failure against the receiver, and set it aside if needed. A failed retry counts only if it hung."""
    failures = retries.count_failures(outcome, receiver.failures, is_first_attempt=is_first_attempt)
    until = Greatest("aside_until", Now() + timedelta(seconds=retries.compute_set_aside_s(outcome, failures)))
    Receiver.objects.filter(pk=receiver.pk).update(is_answering=False, failures=failures, aside_until=until)
    if receiver.subscription and receiver.failures < retries.SET_ASIDE_AFTER <= failures:
        event_log.record("subscription.set_aside", receiver.subscription.name)
    if failures >= retries.SET_ASIDE_AFTER:
        subscription_health.record_failure(receiver.pk, FailureReason.RETRYING, outcome.error)


def _record_receiver_response(receiver: Receiver) -> None:
    """Reset the receiver's failures. Keep `aside_until`, which another lane may just have set from `Retry-After`."""
    Receiver.objects.filter(pk=receiver.pk).update(is_answering=True, failures=0)
    if receiver.subscription and receiver.failures >= retries.SET_ASIDE_AFTER:
        event_log.record("subscription.answering", receiver.subscription.name)

"""Create deliveries from the events in the outbox, and assign them to lanes."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from apps.core.db import raw_sql
from apps.core.encryption import CannotDecrypt
from apps.core.events import event_log
from apps.core.models import Event, EventReader
from apps.egress.url_parsing import get_target
from apps.identities.models import Identity
from apps.jobs import warning_codes
from apps.jobs.models import Job, JobInput
from apps.notifications import event_types, sql, subscription_health
from apps.notifications.models import Delivery, Receiver, Subscription, Term
from apps.notifications.queue import backlog, lanes

logger = logging.getLogger(__name__)

BATCH_SIZE = 500
_JOB_FIELDS = {
    "class": "workload_class__name",
    "region": "region__name",
    "state": "state",
    "attempts": "attempt_count",
    "identity": "identity__name",
    "submitter": "submitter__username",
    "recurring_job": "recurring_job__name",
    "retry_of": "retry_of",
}


def get_origin(url: str) -> str:
    scheme = url.partition(":")[0]
    return f"{scheme}://{get_target(url)}".removesuffix(":443" if scheme == "https" else ":80")


def get_subscriptions() -> QuerySet[Subscription]:
    return Subscription.objects.select_related("route", "receiver").prefetch_related("choices__workload_class")


@transaction.atomic
def dispatch_events() -> bool:
    """Create the deliveries for one batch of events. Return true if there may be more."""
    backlog.lock()
    taken = event_log.take_unread(EventReader.NOTIFICATIONS, BATCH_SIZE)
    subscribable = [event for event in taken if event.kind in event_types.MESSAGES]
    if subscribable and _has_receivers(subscribable):
        enqueue(list(_build_deliveries(subscribable)))
    return len(taken) == BATCH_SIZE


def _has_receivers(events: Sequence[Event]) -> bool:
    """Return true if any subscription or job webhook may want these events. Most events have no receiver."""
    job_ids = [event.subject for event in events if event.kind.startswith("job.")]
    [(chosen, has_webhook)] = raw_sql.fetch_all(sql.POSSIBLE_RECEIVERS, [job_ids])
    patterns, kinds = {pattern for choice in chosen or () for pattern in choice}, {event.kind for event in events}
    if has_webhook or (patterns and event_types.FAILING in kinds):
        return True
    return any(event_types.is_wanted(patterns, kind) for kind in kinds)


def _build_deliveries(events: Sequence[Event]) -> Iterator[Delivery]:
    chosen = [(row, set(row.class_names)) for row in get_subscriptions().filter(enabled=True).order_by("pk")]
    kinds = {event.kind for event in events}
    wanted = {kind for kind in kinds if any(event_types.matches(row.events, kind) for row, _ in chosen)}
    jobs = _load_jobs(events, wanted)
    identities = [event.subject for event in events if event.kind.startswith("identity.") and event.kind in wanted]
    class_of = dict(Identity.objects.filter(name__in=identities).values_list("name", "workload_class__name"))
    origins: dict[str, Receiver] = {}
    for event in events:
        data, url = event.data, None
        if event.kind.startswith("job."):
            if event.subject not in jobs:
                continue
            facts, url = jobs[event.subject]
            data = data | facts
        elif event.kind.startswith("class."):
            data = data | {"class": event.subject}
        elif event.kind.startswith("identity."):
            # A deleted identity's class is only in the event.
            data = data | {"class": class_of.get(event.subject) or data.get("changes", {}).get("class", {}).get("from")}
        about = set(data.get("classes") or filter(None, [data.get("class")]))
        for subscription, classes in chosen:
            is_in_scope = not about or not classes or about & classes
            if is_in_scope and subscription_health.should_receive(subscription, event.kind, event.subject):
                yield build_delivery(subscription.receiver, event, data)
        if url:
            # One receiver per class, since teams that use the same service share its origin but not its rate limits.
            if (origin := f"{get_origin(url)} {data['class']}") not in origins:
                origins[origin], _ = Receiver.objects.get_or_create(subscription=None, origin=origin)
            yield build_delivery(origins[origin], event, data, job_id=event.subject, url=url)


def _load_jobs(events: Sequence[Event], wanted: set[str]) -> dict[str, tuple[dict[str, Any], str | None]]:
    """Return the payload data and the webhook URL of each job that has a receiver, by id."""
    ended = [event for event in events if event.kind.startswith("job.")]
    jobs = Job.objects.without_trials().filter(pk__in=[event.subject for event in ended])
    if not any(event.kind in wanted for event in ended):
        jobs = jobs.filter(input__encrypted_webhook__isnull=False)
    by_id, webhooks = {}, dict(_load_webhook_urls(jobs))
    for pk, warnings, *values in jobs.values_list("pk", "warnings", *_JOB_FIELDS.values()):
        facts = dict(zip(_JOB_FIELDS, values, strict=True))
        incomplete = Job(state=facts["state"], warnings=warnings).incomplete
        facts |= {"warnings": warning_codes.get_codes(warnings), "incomplete": incomplete}
        facts |= {"id": str(pk), "retry_of": facts["retry_of"] and str(facts["retry_of"])}
        by_id[str(pk)] = facts, webhooks.get(pk)
    return by_id


def _load_webhook_urls(jobs: QuerySet[Job]) -> Iterator[tuple[UUID, str | None]]:
    with_webhook = JobInput.objects.filter(job__in=jobs, encrypted_webhook__isnull=False)
    for stored in with_webhook.only("wrapped_key", "encrypted_webhook"):
        try:
            yield stored.pk, stored.webhook
        except CannotDecrypt as error:  # the other jobs' events must still be delivered
            logger.error("Cannot call the webhook of job %s. %s", stored.pk, str(error))


def build_delivery(receiver: Receiver, event: Event, data: dict[str, Any], **fields: Any) -> Delivery:
    kind, subject = event.kind, event.subject
    payload = {
        "type": kind,
        "timestamp": event.at.isoformat(),
        "subject": subject,
        "actor": event.actor or None,
        "text": event_types.format_message(kind, subject, data),
        "data": data,
    }
    is_urgent = event_types.is_urgent(kind)
    return Delivery(receiver=receiver, kind=kind, subject=subject, payload=payload, is_urgent=is_urgent, **fields)


def get_lane_count() -> int:
    return Term.objects.values_list("lanes", flat=True).first() or settings.NOTIFICATION_LANES


def enqueue(deliveries: Sequence[Delivery]) -> None:
    """Assign the deliveries to lanes, save them, and wake the lanes. The caller holds the lock."""
    if not deliveries:
        return
    count = get_lane_count()
    for delivery in deliveries:
        # Round-robin per receiver. With one shared counter, four subscriptions would each always get the same lane.
        delivery.lane = (delivery.receiver.pk + delivery.receiver.dealt) % count
        delivery.receiver.dealt += 1
    receivers = {delivery.receiver for delivery in deliveries}
    Receiver.objects.bulk_update(receivers, ["dealt"])
    Delivery.objects.bulk_create(deliveries, batch_size=1000)
    for is_urgent in {delivery.is_urgent for delivery in deliveries}:
        backlog.trim(is_urgent)
    if Receiver.objects.filter(pk__in=[receiver.pk for receiver in receivers], aside_until__lte=Now()).exists():
        lanes.wake_or_start()
